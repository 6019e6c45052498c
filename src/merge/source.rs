//! One input's task: it loads blocks as far ahead as the merge wants them, and as room allows.

use std::future::pending;
use std::pin::pin;
use std::sync::Arc;

use futures_lite::FutureExt;

use super::block::Block;
use super::inlet::{Inlet, Status};
use super::rekey::Rekeyer;
use super::relief::SpillRequest;
use super::split::Splitter;
use super::window::InputClaim;
use crate::error::Result;
use crate::plan::Weight;
use crate::report::Tally;
use crate::task::queue::Receiver;

pub(super) struct InputTask {
    pub splitter: Splitter,
    pub rekeyer: Option<Box<Rekeyer>>,
    pub claim: Arc<InputClaim>,
    pub inlet: Arc<Inlet>,
    /// Whether the input's records count as spilled.
    pub is_spilled: bool,
    pub tally: Arc<Tally>,
    /// Requests to spill, if the input has enough resident pages to be asked.
    pub relief: Option<Receiver<SpillRequest>>,
}

/// Serves requests to spill while the input's task waits for the merge. With a slow reader, that
/// wait can be long.
struct Spiller {
    requests: Option<Receiver<SpillRequest>>,
    is_spilled: bool,
}

impl Spiller {
    async fn during(&mut self, splitter: &mut Splitter, wait: impl Future<Output = ()>) {
        let mut wait = pin!(wait);
        while let Some(requests) = &self.requests {
            let request = async {
                let Some(request) = requests.recv().await else { return pending().await };
                Some(request)
            };
            let waited = async {
                wait.as_mut().await;
                None
            };
            let Some(SpillRequest { spool, cursor, spilled }) = request.or(waited).await else {
                return;
            };
            if Box::pin(splitter.spill(spool, cursor)).await {
                tracing::trace!(reason = "a final merge spills");
                self.is_spilled = true;
                _ = spilled.send(());
            }
        }
        wait.await;
    }
}

impl InputTask {
    pub async fn run(self) -> Result<()> {
        let Self { mut splitter, mut rekeyer, claim, inlet, is_spilled, tally, relief } = self;
        let mut spiller = Spiller { requests: relief, is_spilled };
        let (mut loaded, mut credits) = (0, 0..);
        let mut credit =
            |weight| claim.credit(credits.next().expect("numbers have no end"), weight);
        loop {
            let mut has_waited = false;
            let is_wanted_and_has_room = async {
                inlet.demand(loaded).await;
                let on_wait = || {
                    has_waited = true;
                    inlet.set_status(Status::OutOfRoom);
                };
                claim.make_room(on_wait).await;
            };
            spiller.during(&mut splitter, is_wanted_and_has_room).await;
            if has_waited {
                inlet.set_status(Status::Flowing);
            }
            let load = async {
                match &mut rekeyer {
                    Some(rekeyer) => Box::pin(rekeyer.load(&mut splitter)).await,
                    None => splitter.load().await,
                }
            };
            let note_pause = async {
                if inlet.may_pause {
                    inlet.set_status(Status::Paused);
                }
                pending().await
            };
            let load = load.or(note_pause).await?;
            let is_slow = inlet.may_pause && splitter.plain.is_slow;

            let mut value_bytes_left = 0;
            let shared_credit = credit(load.weight);
            let blocks = load.blocks.map(|block| {
                let mut block = block?;
                (block.start, block.credit) = (loaded, Some(Arc::clone(&shared_credit)));
                (loaded, value_bytes_left) = (block.end(), block.value_bytes_left);
                Some(Arc::new(block))
            });
            drop(shared_credit);
            if load.is_last {
                let violations = rekeyer.take().map_or(0, |rekeyer| rekeyer.violations());
                let is_spilled = spiller.is_spilled;
                if is_spilled || violations > 0 {
                    tally.update(|progress| {
                        progress.spilled_records += u64::from(is_spilled) * splitter.records;
                        progress.order_violations += violations;
                    });
                }
                // Free the input's memory and files before the merge sees that it has ended.
                drop((splitter, claim, spiller));
                inlet.push(blocks.into_iter().flatten(), Status::Ended);
                return Ok(());
            }
            let status = if is_slow { Status::Paused } else { Status::Flowing };
            inlet.push(blocks.into_iter().flatten(), status);

            while value_bytes_left > 0 {
                spiller.during(&mut splitter, claim.make_room(|| ())).await;
                let bytes = match &mut rekeyer {
                    Some(rekeyer) => rekeyer.piece(&mut splitter, value_bytes_left).await?,
                    None => splitter.piece(value_bytes_left).await?,
                };
                value_bytes_left -= bytes.len();
                let mut piece = Block::of_record(bytes, None, 0);
                // A rekeyer's piece may lie in a stitched record, which the window's shared room
                // cannot pay for.
                piece.credit = Some(credit(if rekeyer.is_some() {
                    Weight::UNSHARED
                } else {
                    splitter.weight
                }));
                spiller.during(&mut splitter, inlet.give_piece(piece)).await;
            }
        }
    }
}
