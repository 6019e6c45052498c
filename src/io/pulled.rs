//! A stream whose bytes a reader makes on the merge's threads, as they are needed.

use std::fmt;
use std::pin::Pin;
use std::task::{Context, Poll};

use futures_lite::AsyncRead;

use crate::error::{Error, Result};
use crate::memory::Page;

pub(crate) struct Pulled {
    /// Must keep returning 0 bytes if it is read again after its end.
    pub reader: Pin<Box<dyn AsyncRead + Send + Sync>>,
    /// The most memory that the reader holds from its first read to its end.
    pub state_bytes: u64,
    /// A guess at the stream's length.
    pub expected_bytes: u64,
    /// For errors: the input's number and its name.
    pub map: u32,
    pub name: String,
}

impl Pulled {
    /// Fills `page` as far as the reader can without waiting. `None` is the end.
    pub fn poll_page(
        &mut self,
        cx: &mut Context<'_>,
        mut page: Page,
    ) -> Poll<Result<Option<Page>>> {
        while !page.spare().is_empty() {
            match self.reader.as_mut().poll_read(cx, page.spare()) {
                Poll::Pending if page.len() == 0 => return Poll::Pending,
                Poll::Pending | Poll::Ready(Ok(0)) => break,
                Poll::Ready(Ok(len)) => page.set_len(page.len() + len),
                Poll::Ready(Err(cause)) => return Poll::Ready(Err(self.error(cause))),
            }
        }
        Poll::Ready(Ok((page.len() > 0).then_some(page)))
    }

    pub fn error(&self, cause: std::io::Error) -> Error {
        Error::Unreadable { map: self.map, from: self.name.clone(), cause }
    }
}

impl fmt::Debug for Pulled {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Pulled").field(&self.name).finish()
    }
}
