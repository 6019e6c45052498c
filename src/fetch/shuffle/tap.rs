//! Lets a merge's thread read a socket that a fetcher's runtime owns.

use std::os::fd::RawFd;
use std::sync::Arc;

use parking_lot::Mutex;

use crate::io::Tap;

/// A borrowed descriptor. Dropping this waits for a tap that is reading, and disables every tap. A
/// duplicate would be simpler, but would halve the number of connections that a reduce can hold.
pub(super) struct SharedSocket(Arc<Mutex<Option<RawFd>>>);

impl SharedSocket {
    /// # Safety
    ///
    /// `fd` must be a socket that stays open until the result is dropped.
    pub unsafe fn new(fd: RawFd) -> Self {
        Self(Arc::new(Mutex::new(Some(fd))))
    }

    pub fn tap(&self) -> Tap {
        let shared = Arc::clone(&self.0);
        Box::new(move |buffer| {
            let fd = shared.lock();
            fd.map_or(0, |fd| read_arrived(fd, buffer))
        })
    }
}

impl Drop for SharedSocket {
    fn drop(&mut self) {
        *self.0.lock() = None;
    }
}

/// Reads what has arrived, unless that is under a quarter of `buffer`. After an error the socket
/// reads as closed, so the fetcher's next read resumes the connection.
fn read_arrived(fd: RawFd, buffer: &mut [u8]) -> usize {
    let mut arrived_bytes: libc::c_int = 0;
    // SAFETY: the request writes one integer. If it fails, the count stays zero.
    unsafe { libc::ioctl(fd, libc::FIONREAD, &raw mut arrived_bytes) };
    if (arrived_bytes as usize) < buffer.len() / 4 {
        return 0;
    }
    // SAFETY: the pointer and length describe `buffer`.
    let len =
        unsafe { libc::recv(fd, buffer.as_mut_ptr().cast(), buffer.len(), libc::MSG_DONTWAIT) };
    len.try_into().unwrap_or(0)
}

#[cfg(test)]
mod tests {
    use std::io::Write;
    use std::os::fd::AsRawFd;
    use std::os::unix::net::UnixStream;

    use super::*;

    #[test]
    #[cfg_attr(miri, ignore)]
    fn a_tap_reads_only_a_good_part_of_a_page_and_only_while_its_socket_is_shared() {
        let (mut server, client) = UnixStream::pair().unwrap();
        // SAFETY: `client` is declared first, so it is dropped last.
        let shared = unsafe { SharedSocket::new(client.as_raw_fd()) };
        let (tap, mut page) = (shared.tap(), [0; 16]);
        server.write_all(b"abc").unwrap();
        assert_eq!(tap(&mut page), 0);
        server.write_all(b"de").unwrap();
        assert_eq!((tap(&mut page), &page[..5]), (5, &b"abcde"[..]));
        server.write_all(b"fghijk").unwrap();
        drop(shared);
        assert_eq!(tap(&mut page), 0);
    }
}
