//! The native methods of the Java class `ringmerge.hadoop.Engine`.
//!
//! Invariant: no panic crosses into the JVM. Each method runs under [`call`], which turns an
//! error or a panic into an `IOException`. The job's own code runs only on the task's thread, inside
//! [`batch`]. The engine's threads call Java only to check a TLS handshake.

mod combiner;
mod comparator;
mod exception;
mod hosts;
mod java;
mod pump;
mod reader;
mod reduce;
mod settings;
mod tls;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;

use anyhow::{Result, anyhow};
use jni::errors::ThrowRuntimeExAndDefault;
use jni::objects::{JByteArray, JClass, JIntArray, JObject, JObjectArray, JString};
use jni::strings::JNIString;
use jni::sys::{jfloat, jint, jlong};
use jni::{Env, EnvUnowned, jni_mangle, jni_sig, jni_str};
use ringmerge::{Error, Source};

use reader::Read;
use reduce::Reduce;
use settings::Settings;

/// How long Java is kept from its events, progress reports and interrupts.
const WAIT: Duration = Duration::from_millis(100);

/// A [`Reduce`] that Java owns, as a `long`. Only [`open`] makes one.
#[repr(transparent)]
#[derive(Default)]
pub struct Handle(jlong);

impl Handle {
    fn reduce(&mut self) -> &mut Reduce {
        // SAFETY: `open` made this from a box. `Engine.java` passes it only under its lock, so
        // nothing else refers to the reduce, and never passes it again after `free`.
        unsafe { &mut *(self.0 as *mut Reduce) }
    }
}

fn call<'a, T: Default>(
    mut env: EnvUnowned<'a>,
    body: impl FnOnce(&mut Env<'a>) -> Result<T>,
) -> T {
    env.with_env(|env| -> jni::errors::Result<T> {
        let outcome = catch_unwind(AssertUnwindSafe(|| body(env))).unwrap_or_else(|panic| {
            match panic.downcast::<String>() {
                Ok(message) => Err(anyhow!(*message)),
                Err(_) => Err(anyhow!("the engine panicked; see the task's stderr")),
            }
        });
        outcome.or_else(|error| {
            if !env.exception_check() {
                let (class, message) = exception::describe(&error);
                env.throw_new(JNIString::new(class), JNIString::new(message))?;
            }
            Ok(T::default())
        })
    })
    .resolve::<ThrowRuntimeExAndDefault>()
}

/// A reduce that has stopped gives its real error with the next batch.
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
        Ok(Handle(Box::into_raw(Box::new(reduce)) as jlong))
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
        unless_stopped(handle.reduce().inputs.add(map.try_into()?, source))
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
        let reduce = handle.reduce();
        let source = Source::map_output(file.try_to_string(env)?, reduce.partition);
        unless_stopped(reduce.inputs.add(map.try_into()?, source))
    });
}

#[jni_mangle("ringmerge.hadoop.Engine")]
pub fn withdraw<'a>(env: EnvUnowned<'a>, _: JClass<'a>, mut handle: Handle, attempt: JString<'a>) {
    call(env, |env| {
        handle.reduce().inputs.withdraw(&attempt.try_to_string(env)?);
        Ok(())
    });
}

#[jni_mangle("ringmerge.hadoop.Engine")]
pub fn skip<'a>(env: EnvUnowned<'a>, _: JClass<'a>, mut handle: Handle, map: jint) {
    call(env, |_| unless_stopped(handle.reduce().inputs.skip(map.try_into()?)));
}

#[jni_mangle("ringmerge.hadoop.Engine")]
pub fn failures<'a>(
    env: EnvUnowned<'a>,
    _: JClass<'a>,
    mut handle: Handle,
) -> JObjectArray<'a, JString<'a>> {
    call(env, |env| {
        let texts: Vec<String> = handle.reduce().failures.try_iter().flatten().collect();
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
        let maps: Vec<u32> = handle.reduce().fetched.try_iter().collect();
        let array = JIntArray::new(env, maps.len())?;
        array.set_region(env, 0, bytemuck::cast_slice(&maps))?;
        Ok(array)
    })
}

#[jni_mangle("ringmerge.hadoop.Engine")]
pub fn tally<'a>(env: EnvUnowned<'a>, _: JClass<'a>, mut handle: Handle, into: JObject<'a>) {
    call(env, |env| {
        let reduce = handle.reduce();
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
    call(env, |env| Ok(JString::from_str(env, handle.reduce().hosts.slowest())?))
}

#[jni_mangle("ringmerge.hadoop.Engine")]
pub fn fallbacks<'a>(env: EnvUnowned<'a>, _: JClass<'a>, mut handle: Handle) -> JString<'a> {
    call(env, |env| {
        Ok(JString::from_str(env, handle.reduce().node.snapshot().io.fallbacks.join("; "))?)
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
    call(env, |env| match handle.reduce().reader.read(WAIT)? {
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
    call(env, |_| Ok(handle.reduce().control.progress().reduced as jfloat))
}

#[jni_mangle("ringmerge.hadoop.Engine")]
pub fn free<'a>(env: EnvUnowned<'a>, _: JClass<'a>, mut handle: Handle) {
    call(env, |_| {
        // SAFETY: it came from `Box::into_raw` in `open`, and Java has already forgotten it.
        drop(unsafe { Box::from_raw(handle.reduce()) });
        Ok(())
    });
}
