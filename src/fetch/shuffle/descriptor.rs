//! Uses a connection's file descriptor directly, bypassing the async runtime that owns it: to set
//! socket options, and to make a *tap*, through which a merge's thread reads the socket.

use std::cell::OnceCell;
use std::mem::MaybeUninit;
use std::net::Shutdown;
use std::os::fd::{AsFd, BorrowedFd, RawFd};
use std::sync::Arc;

use parking_lot::Mutex;
use socket2::SockRef;

use crate::io::Tap;

/// A borrowed socket. Dropping this waits for a tap that is reading, and disables every tap. Giving
/// the tap its own `dup` of the descriptor would be simpler, but each connection would then count
/// twice against the limit on open files.
pub(super) struct Descriptor {
    fd: RawFd,
    low_water_bytes: libc::c_int,
    /// What the taps read from, until this is dropped.
    tapped: OnceCell<Arc<Mutex<Option<RawFd>>>>,
}

impl Descriptor {
    /// # Safety
    ///
    /// `fd` must be a socket that stays open until the result is dropped.
    pub unsafe fn new(fd: RawFd) -> Self {
        Self { fd, low_water_bytes: 1, tapped: OnceCell::new() }
    }

    pub fn tap(&self) -> Tap {
        let tapped = Arc::clone(self.tapped.get_or_init(|| Arc::new(Mutex::new(Some(self.fd)))));
        Box::new(move |buffer| {
            let fd = tapped.lock();
            fd.map_or(0, |fd| read_arrived(fd, buffer))
        })
    }

    /// Sets `SO_RCVLOWAT`: a read waits until this many bytes have arrived.
    pub fn set_low_water(&mut self, bytes: libc::c_int) {
        if std::mem::replace(&mut self.low_water_bytes, bytes) != bytes {
            let (value, len) = ((&raw const bytes).cast(), size_of_val(&bytes) as libc::socklen_t);
            // SAFETY: the pointer and length describe `bytes`. A failure only costs speed.
            unsafe { libc::setsockopt(self.fd, libc::SOL_SOCKET, libc::SO_RCVLOWAT, value, len) };
        }
    }

    /// Turns off the kernel's own tuning of the receive buffer. If the call fails, that only costs
    /// memory, which the kernel bounds.
    pub fn limit_buffer(&self, bytes: u64) {
        // The kernel doubles the size for its bookkeeping.
        let _ = SockRef::from(self).set_recv_buffer_size(bytes as usize / 2);
    }

    pub fn has_bytes_waiting(&self) -> bool {
        let flags = libc::MSG_PEEK | libc::MSG_DONTWAIT;
        SockRef::from(self).recv_with_flags(&mut [MaybeUninit::uninit()], flags).is_ok()
    }

    /// How many packets have arrived out of order. Always zero before Linux 5.4.
    pub fn packets_out_of_order(&self) -> u32 {
        let mut len = size_of::<libc::tcp_info>() as libc::socklen_t;
        // SAFETY: the structure is all integers, and the pointer and length describe it. What the
        // kernel does not fill in stays zero.
        unsafe {
            let mut info: libc::tcp_info = std::mem::zeroed();
            let value = (&raw mut info).cast();
            libc::getsockopt(self.fd, libc::IPPROTO_TCP, libc::TCP_INFO, value, &raw mut len);
            info.tcpi_rcv_ooopack
        }
    }

    /// Completes a pending read, which closing the socket would not.
    pub fn shut_down(&self) {
        let _ = SockRef::from(self).shutdown(Shutdown::Both);
    }
}

impl AsFd for Descriptor {
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the caller of `new` keeps the socket open for as long as `self` lives.
        unsafe { BorrowedFd::borrow_raw(self.fd) }
    }
}

impl Drop for Descriptor {
    fn drop(&mut self) {
        if let Some(tapped) = self.tapped.get() {
            *tapped.lock() = None;
        }
    }
}

/// Reads what has arrived, unless that is under a quarter of `buffer`. Returns 0 on an error too.
/// The fetcher's next read then finds the socket closed, and it reconnects.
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
    fn a_tap_reads_only_a_good_part_of_a_page_and_only_while_its_descriptor_lives() {
        let (mut server, client) = UnixStream::pair().unwrap();
        // SAFETY: `client` is declared first, so it is dropped last.
        let descriptor = unsafe { Descriptor::new(client.as_raw_fd()) };
        let (tap, mut page) = (descriptor.tap(), [0; 16]);
        server.write_all(b"abc").unwrap();
        assert_eq!(tap(&mut page), 0);
        server.write_all(b"de").unwrap();
        assert_eq!((tap(&mut page), &page[..5]), (5, &b"abcde"[..]));
        server.write_all(b"fghijk").unwrap();
        drop(descriptor);
        assert_eq!(tap(&mut page), 0);
    }
}
