//! Encrypted map outputs and encrypted scratch. The plugin's tests have Hadoop do the encrypting.

use std::fs;
use std::path::Path;

use aes::cipher::{KeyIvInit, StreamCipher, StreamCipherSeek};
use ringmerge::format::{Codec, IndexEntry};
use ringmerge::{Damage, Error, IoMode, Job, Node, OnePass, Order, Source};

use crate::support::{Keys, Pair, drain, segment, temp_dir};

const KEY: [u8; 16] = *b"sixteen byte key";
const SECRET: &[u8] = b"plain words that must not reach the disk";

fn run(map: u32, records: u32) -> Vec<Pair> {
    (0..records).map(|number| ((4 * number + map).to_be_bytes().into(), SECRET.into())).collect()
}

/// A file whose segment starts at an odd offset, under a counter that wraps.
fn encrypt(records: &[Pair], codec: Codec) -> (Vec<u8>, IndexEntry) {
    let (offset, iv, (mut body, plain)) = (37u64, [0xff; 16], segment(records, codec));
    let mut cipher = ctr::Ctr128BE::<aes::Aes128>::new(&KEY.into(), &iv.into());
    cipher.seek(offset + 24);
    cipher.apply_keystream(&mut body);
    let entry = IndexEntry {
        offset,
        raw_bytes: plain.raw_bytes + 24,
        stored_bytes: plain.stored_bytes + 24,
    };
    ([&[0; 37][..], &offset.to_be_bytes(), &iv, &body].concat(), entry)
}

fn node(dir: &Path, io: IoMode, encrypts: bool) -> Node {
    Node::builder()
        .memory(16 << 20)
        .scratch_dir(dir)
        .io(io)
        .encrypt_scratch(encrypts)
        .start()
        .unwrap()
}

/// The bytes of the nameless files that this process has in `dir`.
fn scratch_bytes(dir: &Path) -> Vec<u8> {
    let descriptors = fs::read_dir("/proc/self/fd").unwrap().map(|entry| entry.unwrap().path());
    let is_scratch = |path: &Path| fs::read_link(path).is_ok_and(|file| file.starts_with(dir));
    descriptors.filter(|path| is_scratch(path)).flat_map(|path| fs::read(path).unwrap()).collect()
}

#[test]
fn encrypted_map_outputs_are_read_from_files_buffers_and_readers() {
    for (codec, records) in
        [(Codec::None, 0), (Codec::None, 150_000), (Codec::Lz4, 3), (Codec::Zlib, 50_000)]
    {
        let (dir, runs) = (temp_dir(), [0, 1, 2].map(|map| run(map, records)));
        let [file, buffer, read] = runs.each_ref().map(|run| encrypt(run, codec));
        let job =
            Job::new(Order::raw()).codec(codec).one_pass(OnePass::Always).encrypted(&KEY).unwrap();
        let node = node(dir.path(), IoMode::Auto, true);
        let (inputs, mut groups) = node.reduce(&job, 3).unwrap();
        fs::write(dir.path().join("file.out"), file.0).unwrap();
        inputs.add(0, Source::file_range(dir.path().join("file.out"), file.1)).unwrap();
        inputs.add(1, Source::bytes(buffer.0[37..].to_vec(), buffer.1.raw_bytes)).unwrap();
        inputs.read_from(2, &read.0[37..], read.1.into()).unwrap();
        assert!(
            drain(&mut groups).unwrap() == Keys::Raw.merge(&runs),
            "{codec}, {records} records"
        );
    }
}

#[test]
fn a_wrong_key_and_a_node_with_plain_scratch_are_refused() {
    let (dir, (bytes, entry)) = (temp_dir(), encrypt(&run(0, 10), Codec::None));
    let source = || [Source::bytes(bytes[37..].to_vec(), entry.raw_bytes)];
    let job = Job::new(Order::raw()).encrypted(&[1; 32]).unwrap();
    let encrypting = node(dir.path(), IoMode::Auto, true);
    let error = drain(&mut encrypting.merge(&job, source()).unwrap());
    assert!(matches!(error, Err(Error::Damaged { damage: Damage::Checksum, .. })));
    let error = node(dir.path(), IoMode::Auto, false).merge(&job, source()).unwrap_err();
    assert!(error.to_string().contains("encrypt_scratch"), "{error}");
    assert!(Job::new(Order::raw()).encrypted(&[1; 15]).is_err());
}

#[test]
fn encrypted_scratch_holds_no_plain_text_and_no_two_pages_alike() {
    for (io, encrypts) in [(IoMode::Auto, true), (IoMode::Sync, true), (IoMode::Auto, false)] {
        let dir = temp_dir();
        let node = node(dir.path(), io, encrypts);
        let (inputs, mut groups) = node.reduce(&Job::new(Order::raw()), 40).unwrap();
        let (bytes, entry) = segment(&run(0, 15_000), Codec::None);
        (0..40).for_each(|map| inputs.read_from(map, &bytes[..], entry.into()).unwrap());
        assert!(groups.next_record().unwrap().is_some());

        let stored = scratch_bytes(dir.path());
        assert_eq!(memchr::memmem::find(&stored, SECRET).is_none(), encrypts);
        let mut blocks = Vec::from_iter(stored.chunks(4096).filter(|block| block[..16] != [0; 16]));
        blocks.sort_unstable();
        assert!(blocks.len() > 1000);
        assert!(!encrypts || blocks.windows(2).all(|pair| pair[0][..64] != pair[1][..64]));
        assert_eq!(drain(&mut groups).unwrap().len(), 40 * 15_000 - 1);
    }
}
