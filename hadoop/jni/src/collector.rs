//! The native methods of the Java class `SortEngine`. The job's comparator runs only inside these calls.

use anyhow::Result;
use jni::objects::{JByteArray, JClass, JObject, JString};
use jni::sys::{jint, jlong};
use jni::{EnvUnowned, jni_mangle, jni_sig, jni_str};

use crate::call::{WAIT, call};
use crate::settings::SortSettings;
use crate::sorts::{Read, Sorts};

type Handle = crate::call::Handle<Sorts>;

#[jni_mangle("ringmerge.hadoop.SortEngine")]
pub fn open<'a>(env: EnvUnowned<'a>, _: JClass<'a>, settings: JObject<'a>) -> Handle {
    call(env, |env| Ok(Handle::new(Sorts::start(SortSettings::read(env, &settings)?)?)))
}

#[jni_mangle("ringmerge.hadoop.SortEngine")]
pub fn push<'a>(
    env: EnvUnowned<'a>,
    _: JClass<'a>,
    mut handle: Handle,
    slot: jint,
    batch: JByteArray<'a>,
    len: jint,
) {
    call(env, |env| {
        let fill = |bytes: &mut [u8]| batch.get_region(env, 0, bytemuck::cast_slice_mut(bytes));
        handle.get().push(slot.try_into()?, len.try_into()?, |bytes| Ok(fill(bytes)?))
    });
}

/// Returns the batch's partition in the high 32 bits and its length in the low 32; 0 if no batch is
/// ready; or -1 at the sort's end.
#[jni_mangle("ringmerge.hadoop.SortEngine")]
pub fn batch<'a>(
    env: EnvUnowned<'a>,
    _: JClass<'a>,
    mut handle: Handle,
    slot: jint,
    into: JByteArray<'a>,
) -> jlong {
    call(env, |env| match handle.get().read(slot.try_into()?, WAIT)? {
        Read::Batch { partition, bytes } => {
            into.set_region(env, 0, bytemuck::cast_slice(bytes))?;
            Ok(jlong::from(partition) << 32 | bytes.len() as jlong)
        }
        Read::NotYet => Ok(0),
        Read::End => Ok(-1),
    })
}

/// Adds the engine's statistics to `into`, and returns the I/O fallbacks that it has taken.
#[jni_mangle("ringmerge.hadoop.SortEngine")]
pub fn tally<'a>(
    env: EnvUnowned<'a>,
    _: JClass<'a>,
    mut handle: Handle,
    into: JObject<'a>,
) -> JString<'a> {
    call(env, |env| {
        let sorts = handle.get();
        let node = sorts.node.snapshot();
        let figures = [sorts.spilled_records, node.scratch.written_bytes, node.memory.peak_bytes];
        let figures = figures.map(|figure| (figure as jlong).into());
        env.call_method(&into, jni_str!("count"), jni_sig!("(JJJ)V"), &figures)?;
        Ok(JString::from_str(env, node.io.fallbacks.join("; "))?)
    })
}

#[jni_mangle("ringmerge.hadoop.SortEngine")]
pub fn free<'a>(env: EnvUnowned<'a>, _: JClass<'a>, handle: Handle) {
    call(env, |_| -> Result<()> {
        handle.free();
        Ok(())
    });
}
