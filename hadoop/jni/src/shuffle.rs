//! The native methods of the Java class `Engine`.
//!
//! The job's own code runs only on the task's thread, inside [`batch`]. The engine's threads call Java
//! only to check a TLS handshake.

use anyhow::Result;
use jni::objects::{JByteArray, JClass, JIntArray, JObject, JObjectArray, JString};
use jni::sys::{jfloat, jint, jlong};
use jni::{EnvUnowned, jni_mangle, jni_sig, jni_str};
use ringmerge::{Error, Source};

use crate::call::{WAIT, call};
use crate::reader::Read;
use crate::reduce::Reduce;
use crate::settings::Settings;

type Handle = crate::call::Handle<Reduce>;

/// Ignores `Error::Stopped`, since the next call of [`batch`] returns the error that caused it.
fn unless_stopped(outcome: Result<(), Error>) -> Result<()> {
    match outcome {
        Err(Error::Stopped(_)) => Ok(()),
        outcome => Ok(outcome?),
    }
}

#[jni_mangle("ringmerge.hadoop.Engine")]
pub fn open<'a>(env: EnvUnowned<'a>, _: JClass<'a>, settings: JObject<'a>) -> Handle {
    call(env, |env| {
        let reduce = Reduce::start(Settings::read(env, &settings)?)?;
        Ok(Handle::new(reduce))
    })
}

#[jni_mangle("ringmerge.hadoop.Engine")]
pub fn add_host<'a>(
    env: EnvUnowned<'a>,
    _: JClass<'a>,
    mut handle: Handle,
    map: jint,
    host: JString<'a>,
    attempt: JString<'a>,
) {
    call(env, |env| {
        let source = Source::shuffle(host.try_to_string(env)?, attempt.try_to_string(env)?);
        unless_stopped(handle.get().inputs.add(map.try_into()?, source))
    });
}

#[jni_mangle("ringmerge.hadoop.Engine")]
pub fn add_file<'a>(
    env: EnvUnowned<'a>,
    _: JClass<'a>,
    mut handle: Handle,
    map: jint,
    file: JString<'a>,
) {
    call(env, |env| {
        let reduce = handle.get();
        let source = Source::map_output(file.try_to_string(env)?, reduce.partition);
        unless_stopped(reduce.inputs.add(map.try_into()?, source))
    });
}

#[jni_mangle("ringmerge.hadoop.Engine")]
pub fn withdraw<'a>(env: EnvUnowned<'a>, _: JClass<'a>, mut handle: Handle, attempt: JString<'a>) {
    call(env, |env| {
        handle.get().inputs.withdraw(&attempt.try_to_string(env)?);
        Ok(())
    });
}

#[jni_mangle("ringmerge.hadoop.Engine")]
pub fn skip<'a>(env: EnvUnowned<'a>, _: JClass<'a>, mut handle: Handle, map: jint) {
    call(env, |_| unless_stopped(handle.get().inputs.skip(map.try_into()?)));
}

#[jni_mangle("ringmerge.hadoop.Engine")]
pub fn failures<'a>(
    env: EnvUnowned<'a>,
    _: JClass<'a>,
    mut handle: Handle,
) -> JObjectArray<'a, JString<'a>> {
    call(env, |env| {
        let texts: Vec<String> = handle.get().failures.try_iter().flatten().collect();
        let array = JObjectArray::<JString>::new(env, texts.len(), JString::default())?;
        for (index, text) in texts.iter().enumerate() {
            let text = JString::from_str(env, text)?;
            array.set_element(env, index, &text)?;
            env.delete_local_ref(text);
        }
        Ok(array)
    })
}

#[jni_mangle("ringmerge.hadoop.Engine")]
pub fn fetched<'a>(env: EnvUnowned<'a>, _: JClass<'a>, mut handle: Handle) -> JIntArray<'a> {
    call(env, |env| {
        let maps: Vec<u32> = handle.get().fetched.try_iter().collect();
        let array = JIntArray::new(env, maps.len())?;
        array.set_region(env, 0, bytemuck::cast_slice(&maps))?;
        Ok(array)
    })
}

#[jni_mangle("ringmerge.hadoop.Engine")]
pub fn tally<'a>(env: EnvUnowned<'a>, _: JClass<'a>, mut handle: Handle, into: JObject<'a>) {
    call(env, |env| {
        let reduce = handle.get();
        let (progress, node) = (reduce.control.progress(), reduce.node.snapshot());
        let merges = progress.merges;
        for (field, count) in [
            (jni_str!("mapsDone"), progress.maps_done.into()),
            (jni_str!("mapsSkipped"), progress.maps_skipped.into()),
            (jni_str!("storedBytes"), progress.stored_bytes),
            (jni_str!("spilledRecords"), progress.spilled_records),
            (jni_str!("scratchBytesWritten"), node.scratch.written_bytes),
            (jni_str!("mergesInMemory"), merges.memory_to_memory),
            (jni_str!("mergesToDisk"), merges.memory_to_disk),
            (jni_str!("mergesOnDisk"), merges.disk_to_disk),
            (jni_str!("peakMemoryBytes"), node.memory.peak_bytes),
            (jni_str!("pendingIo"), node.io.queue_depth),
        ] {
            env.set_field(&into, field, jni_sig!("J"), jlong::try_from(count)?.into())?;
        }
        Ok(())
    });
}

#[jni_mangle("ringmerge.hadoop.Engine")]
pub fn slowest_host<'a>(env: EnvUnowned<'a>, _: JClass<'a>, mut handle: Handle) -> JString<'a> {
    call(env, |env| Ok(JString::from_str(env, handle.get().hosts.slowest())?))
}

#[jni_mangle("ringmerge.hadoop.Engine")]
pub fn fallbacks<'a>(env: EnvUnowned<'a>, _: JClass<'a>, mut handle: Handle) -> JString<'a> {
    call(env, |env| {
        Ok(JString::from_str(env, handle.get().node.snapshot().io.fallbacks.join("; "))?)
    })
}

#[jni_mangle("ringmerge.hadoop.Engine")]
pub fn batch<'a>(
    env: EnvUnowned<'a>,
    _: JClass<'a>,
    mut handle: Handle,
    into: JByteArray<'a>,
    offset: jint,
) -> jint {
    call(env, |env| match handle.get().reader.read(WAIT)? {
        Read::Batch(bytes) => {
            into.set_region(env, offset, bytemuck::cast_slice(bytes))?;
            Ok(bytes.len().try_into()?)
        }
        Read::NotYet => Ok(0),
        Read::End => Ok(-1),
    })
}

#[jni_mangle("ringmerge.hadoop.Engine")]
pub fn reduced<'a>(env: EnvUnowned<'a>, _: JClass<'a>, mut handle: Handle) -> jfloat {
    call(env, |_| Ok(handle.get().control.progress().reduced as jfloat))
}

#[jni_mangle("ringmerge.hadoop.Engine")]
pub fn free<'a>(env: EnvUnowned<'a>, _: JClass<'a>, handle: Handle) {
    call(env, |_| {
        handle.free();
        Ok(())
    });
}
