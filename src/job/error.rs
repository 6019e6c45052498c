//! The two kinds of error that the command tells apart from a failed run.

/// An error in the call or its settings.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Usage(pub String);

/// Formats a [`Usage`] error.
#[doc(hidden)]
#[macro_export]
macro_rules! usage {
    ($($format:tt)*) => {
        anyhow::Error::new($crate::job::error::Usage(format!($($format)*)))
    };
}
pub use usage;

/// The context of an error in writing to standard output.
#[derive(Debug, thiserror::Error)]
#[error("standard output")]
pub struct Stdout;
