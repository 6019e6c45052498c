//! Where a caller's tasks stop, until nothing else on the node can move.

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
