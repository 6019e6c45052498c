//! One input's task: it loads blocks as far ahead as the merge wants them, and as room allows.

use std::sync::Arc;

use super::block::Block;
use super::inlet::{Inlet, Status};
use super::rekey::Rekeyer;
use super::split::Splitter;
use super::window::Claim;
use crate::error::Result;
use crate::plan::Weight;
use crate::report::Tally;

pub(super) struct Source {
    pub splitter: Splitter,
    pub rekeyer: Option<Box<Rekeyer>>,
    pub claim: Arc<Claim>,
    pub inlet: Arc<Inlet>,
    /// Whether its records count as spilled.
    pub is_spilled: bool,
    pub tally: Arc<Tally>,
}

impl Source {
    pub async fn run(self) -> Result<()> {
        let Self { mut splitter, mut rekeyer, claim, inlet, is_spilled, tally } = self;
        let (mut loaded, mut credits) = (0, 0..);
        let mut credit =
            |weight| claim.credit(credits.next().expect("numbers have no end"), weight);
        loop {
            inlet.demand(loaded).await;
            let mut has_waited = false;
            claim
                .make_room(|| {
                    has_waited = true;
                    inlet.set_status(Status::OutOfRoom);
                })
                .await;
            if has_waited {
                inlet.set_status(Status::Flowing);
            }
            let load = match &mut rekeyer {
                Some(rekeyer) => Box::pin(rekeyer.load(&mut splitter)).await?,
                None => splitter.load().await?,
            };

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
                if is_spilled || violations > 0 {
                    tally.update(|progress| {
                        progress.spilled_records += u64::from(is_spilled) * splitter.records;
                        progress.order_violations += violations;
                    });
                }
                // Whoever sees the end may expect the input's memory and files to be free.
                drop((splitter, claim));
                inlet.push(blocks.into_iter().flatten(), Status::Ended);
                return Ok(());
            }
            inlet.push(blocks.into_iter().flatten(), Status::Flowing);

            while value_bytes_left > 0 {
                claim.make_room(|| ()).await;
                let bytes = match &mut rekeyer {
                    Some(rekeyer) => rekeyer.piece(&mut splitter, value_bytes_left).await?,
                    None => splitter.piece(value_bytes_left).await?,
                };
                value_bytes_left -= bytes.len();
                let mut piece = Block::of_record(bytes, None, 0);
                // A rekeyer's piece may be in a stitched record, whose room is not the window's to lend.
                piece.credit = Some(credit(if rekeyer.is_some() {
                    Weight::UNSHARED
                } else {
                    splitter.weight
                }));
                inlet.give_piece(piece).await;
            }
        }
    }
}
