//! The caller's side of a sort: a task for each writer pushes one map's rows, shuffled.

use std::collections::{HashMap, VecDeque};
use std::rc::Rc;

use super::scenario::Reduce;
use super::world::{Actor, World};
use crate::error::{Error, Result};
use crate::{Groups, SortWriter, Sorter};

/// Pushes every map and finishes the sort. Fails with the error that ended the sort, whichever writer received it.
pub async fn push_all(sorter: Sorter, world: &Rc<World>, reduce: &Rc<Reduce>) -> Result<Groups> {
    let (sender, outcomes) = async_channel::unbounded();
    for map in 0..reduce.data.maps.len() {
        let (writer, sender) = (sorter.writer()?, sender.clone());
        let push = push(writer, map, Rc::clone(world), Rc::clone(reduce));
        world.spawn(Actor::Caller, async move { _ = sender.try_send(push.await) });
    }
    drop(sender);
    let mut outcome = Ok(());
    while let Ok(next) = outcomes.recv().await {
        if next.is_err() && matches!(outcome, Ok(()) | Err(Error::Stopped(_))) {
            outcome = next;
        }
    }
    outcome?;
    sorter.finish_async().await
}

/// Pushes one map's rows in random order, except that the values of each key keep their order.
async fn push(
    mut writer: SortWriter,
    map: usize,
    world: Rc<World>,
    reduce: Rc<Reduce>,
) -> Result<()> {
    let (spec, rows) = (&reduce.spec, &reduce.data.maps[map]);
    let mut values = HashMap::<_, VecDeque<_>>::new();
    rows.iter().for_each(|&(key, value)| values.entry(key).or_default().push_back(value));
    let mut keys = Vec::from_iter(rows.iter().map(|row| row.0));
    while !keys.is_empty() {
        let key = keys.swap_remove(world.pick(..keys.len()));
        let value = values.get_mut(&key).and_then(VecDeque::pop_front).unwrap();
        writer.push_to_async(spec.partition_of(key), &reduce.data.keys[key], value).await?;
        if world.one_in(30) {
            world.sleep_up_to(spec.pause_us).await;
        }
    }
    writer.finish_async().await
}
