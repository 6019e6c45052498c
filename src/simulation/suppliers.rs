//! The caller's own records for one map: pushed to a writer, or supplied as the merge pulls them.

use std::rc::Rc;

use bytes::Bytes;
use fastrand::Rng;
use futures_lite::future::yield_now;

use super::parking::Parking;
use super::scenario::{Flaw, Habit, Reduce, Route};
use super::world::World;
use crate::error::Result;
use crate::{MapWriter, Outlet, Source};

pub async fn write(
    mut writer: MapWriter,
    map: u32,
    world: Rc<World>,
    reduce: Rc<Reduce>,
    parking: Rc<Parking>,
) -> Result<()> {
    let (spec, rows) = (&reduce.spec, &reduce.data.maps[map as usize]);
    let parks_at = world.pick(..=rows.len());
    for (index, &(key, value)) in rows.iter().enumerate() {
        writer.push_async(&reduce.data.keys[key], value).await?;
        if spec.habit == Habit::ParksWriters && index == parks_at {
            parking.park().await;
        } else if world.one_in(30) {
            world.sleep_up_to(spec.pause_us).await;
        }
    }
    if spec.flaw == Some((map, Flaw::AbandonedWriter)) {
        Ok(())
    } else {
        writer.finish_async().await
    }
}

/// A supply of `map`'s records. `route` is `Supplied` or `Streamed`.
pub fn source(route: Route, map: u32, world: &World, reduce: &Reduce) -> Source {
    let (data, mut rng) = (&reduce.data, Rng::with_seed(world.pick(..) as u64));
    let rows = data.maps[map as usize].iter().map(|&(key, value)| (data.keys[key].clone(), value));
    let rows = Vec::from_iter(rows);
    let fails_at =
        (reduce.spec.flaw == Some((map, Flaw::FailingSource))).then(|| rng.usize(..=rows.len()));
    let (copies_one_in, pauses_one_in) =
        ([1, 20, u32::MAX][rng.usize(..3)], [2, 50, u32::MAX][rng.usize(..3)]);
    let produce = move |mut out: Outlet| async move {
        for (key, value) in rows.iter().take(fails_at.unwrap_or(usize::MAX)) {
            match rng.u32(..copies_one_in) {
                0 => out.push(key, value).await,
                _ => out.push_shared(key, value, &Bytes::from_static(value)).await,
            }
            if rng.u32(..pauses_one_in) == 0 {
                out.flush();
                yield_now().await;
            }
        }
        fails_at.map_or(Ok(()), |_| Err("on purpose"))
    };
    if route == Route::Streamed { Source::from_async_fn(produce) } else { Source::from_fn(produce) }
}
