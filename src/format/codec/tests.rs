use std::io::{Read, Write};

use super::*;

fn codecs() -> impl Iterator<Item = Codec> {
    let is_built = |codec: &Codec| *codec != Codec::Zstd || cfg!(feature = "zstd");
    Codec::ALL.into_iter().skip(1).filter(is_built)
}

fn encode(codec: Codec, plain: &[u8]) -> Vec<u8> {
    let mut encoder = Encoder::new(Vec::new(), codec).unwrap();
    encoder.write_all(plain).unwrap();
    encoder.finish().unwrap()
}

/// Decodes `stored` in pieces, and checks the buffers against their bounds.
fn decode(codec: Codec, stored: &[u8], piece_bytes: usize) -> Result<Vec<u8>, FormatError> {
    let state_bytes = codec.state_bytes(&stored[..stored.len().min(32)]);
    let mut decoder = Decoder::new(codec, Codec::BUFFER_BYTES, state_bytes)?;
    let (mut staging, mut output, mut plain) = (Vec::new(), Vec::new(), Vec::new());
    for mut input in stored.chunks(piece_bytes) {
        while let len @ 1.. = decoder.decode(&mut input, &mut staging, &mut output)? {
            assert!(staging.is_empty());
            plain.extend_from_slice(&output[..len]);
        }
        assert!(input.is_empty());
    }
    assert!(output.capacity() <= codec.output_bytes(Codec::BUFFER_BYTES));
    assert!(staging.capacity() <= codec.staging_bytes(Codec::BUFFER_BYTES));
    decoder.finish().map(|()| plain)
}

/// Noise, which no codec shrinks, then a run, which all do.
fn sample(noise_bytes: usize, run_bytes: usize) -> Vec<u8> {
    let mut plain = vec![b'x'; noise_bytes + run_bytes];
    fastrand::Rng::with_seed(1).fill(&mut plain[..noise_bytes]);
    plain
}

#[test]
fn round_trips_in_pieces_of_any_size() {
    for codec in codecs() {
        for (plain, piece_sizes) in [
            (sample(0, 0), [1, 2, 100]),
            (sample(300, 3000), [1, 3, 17]),
            (sample(0, stream::OUTPUT_BYTES), [1, 5, 4096]),
            (sample(300_000, 2_000_000), [1021, 65_536, usize::MAX]),
        ] {
            let stored = encode(codec, &plain);
            for piece_bytes in piece_sizes {
                let decoded = decode(codec, &stored, piece_bytes).unwrap();
                assert!(decoded == plain, "{codec}, in pieces of {piece_bytes}");
            }
        }
    }
}

/// Each reader here stops at the end of the first stream, and checks its trailer.
#[test]
fn pieces_join_into_one_stream() {
    let mut rng = fastrand::Rng::with_seed(3);
    // Runs of four are the worst case for bzip2's first encoding. Short periods make Zstandard
    // refer to the offsets of earlier matches, which a piece must not do at its start.
    let fours = Vec::from_iter((0..400_000).flat_map(|_| [rng.u8(..); 4]));
    let mut periods = Vec::new();
    while periods.len() < 4_300_000 {
        let unit = Vec::from_iter((0..rng.choice([1, 4, 8, 13]).unwrap()).map(|_| rng.u8(..)));
        periods.extend(unit.repeat(rng.usize(5..60)));
    }
    for codec in codecs() {
        let exact = &fours[..Compression::of(codec).piece_bytes()];
        for plain in [&fours[..], &periods, exact] {
            let stored = encode(codec, plain);
            let mut reader: Box<dyn Read> = match codec {
                Codec::Zlib => Box::new(flate2::bufread::ZlibDecoder::new(&stored[..])),
                Codec::Gzip => Box::new(flate2::bufread::GzDecoder::new(&stored[..])),
                Codec::Bzip2 => Box::new(::bzip2::bufread::BzDecoder::new(&stored[..])),
                Codec::Zstd => Box::new(::zstd::Decoder::new(&stored[..]).unwrap().single_frame()),
                _ => {
                    Box::new(DecodeReader::new(&stored[..], codec, Codec::BUFFER_BYTES, 0).unwrap())
                }
            };
            let mut decoded = Vec::new();
            reader.read_to_end(&mut decoded).unwrap();
            assert!(decoded == plain, "{codec}, {} bytes", plain.len());
        }
    }
}

#[test]
fn accepts_concatenated_and_empty_streams() {
    for codec in codecs() {
        let stored = [&b"one"[..], b"", b"two", b""].map(|plain| encode(codec, plain)).concat();
        for piece_bytes in [1, 7, usize::MAX] {
            assert_eq!(decode(codec, &stored, piece_bytes).unwrap(), b"onetwo");
        }
    }
}

#[test]
fn notices_a_cut_at_any_byte() {
    for codec in codecs() {
        let stored = encode(codec, &sample(40, 400));
        for len in 1..stored.len() {
            assert_eq!(decode(codec, &stored[..len], 9), Err(FormatError::Truncated(codec)));
        }
    }
}

#[test]
fn damage_stays_within_the_buffers() {
    let mut rng = fastrand::Rng::with_seed(2);
    for codec in codecs() {
        let stored = encode(codec, &sample(60, 5000));
        let refused = (0..300).filter(|_| {
            let mut damaged = stored.clone();
            damaged[rng.usize(..stored.len())] ^= rng.u8(1..);
            decode(codec, &damaged, rng.usize(1..200)).is_err()
        });
        assert!(refused.count() > 0, "{codec}");
    }
}

#[test]
fn another_codecs_data_is_refused_with_a_hint() {
    for codec in codecs() {
        for other in codecs().chain([Codec::None]).filter(|&other| other != codec) {
            let error = decode(codec, &encode(other, &sample(500, 500)), 64).unwrap_err();
            assert!(error.to_string().contains("map output codec"), "{error}");
        }
    }
}

#[test]
fn a_huge_chunk_is_refused_before_it_is_gathered() {
    let lengths = [0x6000_0000u32; 2].map(u32::to_be_bytes).concat();
    for codec in [Codec::Snappy, Codec::Lz4] {
        let error = decode(codec, &lengths, 8).unwrap_err().to_string();
        assert!(error.contains(&format!("io.compression.codec.{codec}.buffersize")), "{error}");
    }
}

#[test]
fn a_chunk_that_expands_past_the_buffer_names_the_setting() {
    for codec in [Codec::Snappy, Codec::Lz4] {
        let stored = encode(codec, &sample(0, 5000));
        let mut decoder = Decoder::new(codec, 4096, 0).unwrap();
        let result = decoder.decode(&mut &stored[..], &mut Vec::new(), &mut Vec::new());
        assert!(matches!(result, Err(FormatError::ChunkTooLarge { .. })), "{result:?}");
    }
}

#[test]
fn a_later_stream_may_not_outgrow_the_first() {
    let mut small = ::bzip2::write::BzEncoder::new(Vec::new(), ::bzip2::Compression::fast());
    small.write_all(b"one").unwrap();
    let cases = [
        (Codec::Bzip2, small.finish().unwrap()),
        #[cfg(feature = "zstd")]
        (Codec::Zstd, ::zstd::bulk::compress(b"one", 3).unwrap()),
    ];
    for (codec, first) in cases {
        assert_eq!(decode(codec, &first, 1).unwrap(), b"one");
        let stored = [first, encode(codec, &sample(0, 300_000))].concat();
        for piece_bytes in [1, usize::MAX] {
            let result = decode(codec, &stored, piece_bytes);
            assert!(matches!(result, Err(FormatError::StateTooLarge { .. })), "{codec}");
        }
    }
}

#[cfg(feature = "zstd")]
#[test]
fn zstd_state_bounds_what_the_library_takes() {
    use ::zstd::zstd_safe::{DCtx, InBuffer, OutBuffer};
    let plain = sample(1000, 3_000_000);
    let known_size = |len| ::zstd::bulk::compress(&plain[..len], 3).unwrap();
    for stored in
        [encode(Codec::Zstd, &plain), known_size(100), known_size(9000), known_size(900_000)]
    {
        let (mut context, mut output) = (DCtx::create(), [0; 16]);
        let (mut output, mut input) =
            (OutBuffer::around(&mut output[..]), InBuffer::around(&stored));
        context.decompress_stream(&mut output, &mut input).unwrap();
        assert!(context.sizeof() <= Codec::Zstd.state_bytes(&stored));
    }
}

#[test]
fn empty_streams_are_hadoops() {
    assert_eq!(encode(Codec::Snappy, b""), [0; 4]);
    assert_eq!(encode(Codec::Lz4, b""), [0; 4]);
    assert_eq!(encode(Codec::Zlib, b""), b"\x78\x9c\x03\0\0\0\0\x01");
    assert_eq!(encode(Codec::Bzip2, b""), b"BZh9\x17\x72\x45\x38\x50\x90\0\0\0\0");
}

#[test]
fn names_and_classes_parse() {
    for codec in Codec::ALL {
        assert_eq!(codec.to_string().parse(), Ok(codec));
        assert_eq!(codec.class_name().unwrap_or("NONE").parse(), Ok(codec));
    }
    assert_eq!("default".parse(), Ok(Codec::Zlib));
    let error = "lzo".parse::<Codec>().unwrap_err().to_string();
    assert!(error.contains("\"lzo\"") && error.contains("snappy, lz4"), "{error}");
}
