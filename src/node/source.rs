//! Where one input of a reduce is.

use std::convert::Infallible;
use std::path::PathBuf;
use std::pin::pin;

use bytes::Bytes;
use futures_lite::future::poll_once;
use futures_lite::{Stream, StreamExt};

use crate::error::BoxError;
use crate::fetch::Local;
use crate::format::IndexEntry;
use crate::supply::{Outlet, Producer};

/// One sorted input: your own records, or a map output.
///
/// Your own records are pulled as the merge needs them, from the first read on. They go through
/// scratch only if there are more inputs than the memory has buffers for. An error of yours ends
/// the reduce as [`Error::Source`](crate::Error::Source).
///
/// A map output is a *segment*, as [`MapOutputWriter`](crate::format::MapOutputWriter) and Hadoop
/// write it. Its checksum is verified before any of its records is used, unless the job asks for
/// [one pass](crate::Job::one_pass).
#[derive(Debug)]
pub struct Source(pub(super) Kind);

#[derive(Debug)]
pub(super) enum Kind {
    Local(Local),
    OnNode(Producer),
    OnReader(Producer),
    #[cfg(feature = "net")]
    Shuffle {
        host: String,
        attempt: String,
    },
}

/// Your own records.
impl Source {
    /// The records that `produce` pushes, on the node's threads. This suits a cursor that lends its
    /// records, records borrowed from data that `produce` owns, and
    /// [values that are not copied](Outlet::push_shared).
    ///
    /// `produce` may read files. It should not block on anything slower, since it occupies one of
    /// the node's threads. It runs outside any async runtime: if it needs one, see
    /// [`from_async_fn`](Self::from_async_fn). Both kinds of source can read another reduce through
    /// that reduce's async calls.
    ///
    /// ```
    /// # use std::{collections::BTreeMap, sync::Arc};
    /// let memtable = Arc::new(BTreeMap::from([("fig", "purple"), ("pear", "green")]));
    /// let source = ringmerge::Source::from_fn(async move |mut out| {
    ///     for (key, value) in memtable.range("g"..) {
    ///         out.push(key.as_bytes(), value.as_bytes()).await;
    ///     }
    ///     std::io::Result::Ok(())
    /// });
    /// ```
    pub fn from_fn<F, E>(produce: impl FnOnce(Outlet) -> F + Send + 'static) -> Self
    where
        F: Future<Output = Result<(), E>> + Send + 'static,
        E: Into<BoxError>,
    {
        Self(Kind::OnNode(producer(produce)))
    }

    /// As [`from_fn`](Self::from_fn), but `produce` runs inside your calls that read the result. So
    /// it can use the timers, sockets and files of the runtime that you read in.
    pub fn from_async_fn<F, E>(produce: impl FnOnce(Outlet) -> F + Send + 'static) -> Self
    where
        F: Future<Output = Result<(), E>> + Send + 'static,
        E: Into<BoxError>,
    {
        Self(Kind::OnReader(producer(produce)))
    }

    /// The keys and values of an iterator, which runs on the node's threads.
    pub fn records<K, V>(
        records: impl IntoIterator<Item = (K, V), IntoIter: Send + 'static>,
    ) -> Self
    where
        K: AsRef<[u8]> + Send,
        V: AsRef<[u8]> + Send,
    {
        let mut records = records.into_iter();
        Self::try_records(std::iter::from_fn(move || records.next().map(Ok::<_, Infallible>)))
    }

    /// As [`records`](Self::records), for an iterator that can fail.
    pub fn try_records<K, V, E>(
        records: impl IntoIterator<Item = Result<(K, V), E>, IntoIter: Send + 'static>,
    ) -> Self
    where
        K: AsRef<[u8]> + Send,
        V: AsRef<[u8]> + Send,
        E: Into<BoxError>,
    {
        let mut records = records.into_iter();
        Self::from_fn(move |mut out| async move {
            loop {
                let Some((key, value)) = records.next().transpose().map_err(Into::into)? else {
                    return Ok::<_, BoxError>(());
                };
                out.push(key.as_ref(), value.as_ref()).await;
            }
        })
    }

    /// The keys and values of an async stream, which is polled inside your calls that read the
    /// result. Whenever the stream is pending, all records that it has yielded are flushed to the
    /// merge.
    pub fn stream<K, V, E>(records: impl Stream<Item = Result<(K, V), E>> + Send + 'static) -> Self
    where
        K: AsRef<[u8]> + Send,
        V: AsRef<[u8]> + Send,
        E: Into<BoxError>,
    {
        Self::from_async_fn(move |mut out| async move {
            let mut records = pin!(records.map(|record| record.map_err(Into::<BoxError>::into)));
            loop {
                let ready = poll_once(records.next()).await;
                let next = match ready {
                    Some(next) => next,
                    None => {
                        out.flush();
                        records.next().await
                    }
                };
                let Some((key, value)) = next.transpose()? else { return Ok::<_, BoxError>(()) };
                out.push(key.as_ref(), value.as_ref()).await;
            }
        })
    }
}

fn producer<F, E>(produce: impl FnOnce(Outlet) -> F + Send + 'static) -> Producer
where
    F: Future<Output = Result<(), E>> + Send + 'static,
    E: Into<BoxError>,
{
    Producer::new(move |out| async move { produce(out).await.map_err(Into::into) })
}

/// Map outputs.
impl Source {
    /// One partition of a `file.out`, whose index is beside it as `file.out.index`.
    ///
    /// Parts that do not fit in memory are read again later, so the file must not change meanwhile.
    pub fn map_output(path: impl Into<PathBuf>, partition: u32) -> Self {
        Self(Kind::Local(Local::MapOutput(path.into(), partition)))
    }

    /// As [`map_output`](Self::map_output), for a segment anywhere in any file. `range` is from its
    /// index, or from [`end_partition`](crate::format::MapOutputWriter::end_partition).
    pub fn file_range(path: impl Into<PathBuf>, range: IndexEntry) -> Self {
        Self(Kind::Local(Local::FileRange(path.into(), range)))
    }

    /// A segment that is already in memory, and its length without compression. It is merged where
    /// it is, outside the budget, and dropped when it has been read.
    ///
    /// [`end_partition`](crate::format::MapOutputWriter::end_partition) returns `raw_bytes`.
    /// Without a codec it is the segment's length less the four bytes of its checksum.
    pub fn bytes(segment: impl AsRef<[u8]> + Send + 'static, raw_bytes: u64) -> Self {
        Self(Kind::Local(Local::Buffer(Bytes::from_owner(segment), raw_bytes)))
    }

    /// A sorted input that `pulled` produces. It is staged if small, and otherwise read in one
    /// pass.
    #[cfg(feature = "cli")]
    pub(crate) fn pulled(pulled: crate::io::Pulled) -> Self {
        Self(Kind::Local(Local::Pulled(pulled.into())))
    }

    /// A map attempt on the shuffle server at `host`, which is a name or address and a port. The
    /// job needs its [`Shuffle`](crate::Shuffle) settings.
    #[cfg(feature = "net")]
    pub fn shuffle(host: impl Into<String>, attempt: impl Into<String>) -> Self {
        Self(Kind::Shuffle { host: host.into(), attempt: attempt.into() })
    }
}
