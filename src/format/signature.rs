//! The HMAC that signs a shuffle's requests and replies, in each algorithm that the JDK offers.

use std::str::FromStr;

use base64::prelude::{BASE64_STANDARD, Engine};
use hmac::{KeyInit, Mac, SimpleHmac};

use super::FormatError;

/// Lists the algorithms once: the variant, Java's name for it, and its hash.
macro_rules! algorithms {
    ($($(#[$attribute:meta])* $variant:ident $name:literal $hash:ty,)*) => {
        /// A value of Hadoop's `hadoop.security.secret-manager.key-generator.algorithm`.
        ///
        /// It parses from Java's name, such as `HmacSHA256`, in any case.
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
        #[non_exhaustive]
        pub enum HmacAlgorithm {
            $(#[doc = concat!("`", $name, "`")] $(#[$attribute])* $variant,)*
        }

        const NAMES: &[(&str, HmacAlgorithm)] = &[$(($name, HmacAlgorithm::$variant),)*];

        impl Secret<'_> {
            /// The signature of `message`, in Base64.
            pub(super) fn sign(self, message: &str) -> String {
                match self.algorithm {
                    $(HmacAlgorithm::$variant => BASE64_STANDARD
                        .encode(self.mac::<SimpleHmac<$hash>>(message).finalize().into_bytes()),)*
                }
            }

            /// Compares in constant time.
            pub(super) fn verify(self, message: &str, signature: &[u8]) -> bool {
                BASE64_STANDARD.decode(signature).is_ok_and(|given| match self.algorithm {
                    $(HmacAlgorithm::$variant => {
                        self.mac::<SimpleHmac<$hash>>(message).verify_slice(&given).is_ok()
                    })*
                })
            }
        }
    };
}

algorithms! {
    Md5 "HmacMD5" md5::Md5,
    #[default]
    Sha1 "HmacSHA1" sha1::Sha1,
    Sha224 "HmacSHA224" sha2::Sha224,
    Sha256 "HmacSHA256" sha2::Sha256,
    Sha384 "HmacSHA384" sha2::Sha384,
    Sha512 "HmacSHA512" sha2::Sha512,
    Sha512_224 "HmacSHA512/224" sha2::Sha512_224,
    Sha512_256 "HmacSHA512/256" sha2::Sha512_256,
    Sha3_224 "HmacSHA3-224" sha3::Sha3_224,
    Sha3_256 "HmacSHA3-256" sha3::Sha3_256,
    Sha3_384 "HmacSHA3-384" sha3::Sha3_384,
    Sha3_512 "HmacSHA3-512" sha3::Sha3_512,
}

impl FromStr for HmacAlgorithm {
    type Err = FormatError;

    fn from_str(name: &str) -> Result<Self, FormatError> {
        let found = NAMES.iter().find(|(known, _)| known.eq_ignore_ascii_case(name));
        found.map(|&(_, algorithm)| algorithm).ok_or_else(|| FormatError::UnknownHmac(name.into()))
    }
}

/// A job's key, and the algorithm to sign with. Plain bytes convert into one that uses SHA-1.
#[derive(Clone, Copy)]
pub struct Secret<'a> {
    /// The algorithm that the cluster has chosen.
    pub algorithm: HmacAlgorithm,
    /// The job token's raw bytes.
    pub key: &'a [u8],
}

impl Secret<'_> {
    fn mac<M: Mac + KeyInit>(self, message: &str) -> M {
        M::new_from_slice(self.key).expect("HMAC takes a key of any length").chain_update(message)
    }
}

impl<'a, T: AsRef<[u8]> + ?Sized> From<&'a T> for Secret<'a> {
    fn from(key: &'a T) -> Self {
        Self { algorithm: HmacAlgorithm::default(), key: key.as_ref() }
    }
}
