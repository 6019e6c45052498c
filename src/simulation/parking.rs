//! Suspends a caller's tasks until everything else on the node is idle, to simulate a caller that stalls.

use std::cell::RefCell;

use futures_channel::oneshot;

#[derive(Default)]
pub struct Parking(RefCell<Vec<oneshot::Sender<()>>>);

impl Parking {
    pub async fn park(&self) {
        let (release, released) = oneshot::channel();
        self.0.borrow_mut().push(release);
        _ = released.await;
    }

    pub fn is_in_use(&self) -> bool {
        !self.0.borrow().is_empty()
    }

    pub fn release(&self) {
        self.0.take();
    }
}
