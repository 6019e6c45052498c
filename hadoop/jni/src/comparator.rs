//! The job's own comparator as the engine's order, through the Java class `JobComparator`.

use std::cmp::Ordering;
use std::panic::resume_unwind;
use std::sync::Arc;

use anyhow::Result;
use bytemuck::cast_slice;
use jni::objects::{Global, JByteArray, JIntArray, JMethodID, JObject};
use jni::signature::{Primitive, ReturnType};
use jni::sys::{jint, jvalue};
use jni::{Env, jni_sig, jni_str};
use ringmerge::foreign::{ForeignOrder, Tournament};

use crate::java::{Object, with_java};

pub struct Comparator(Arc<Shared>);

struct Shared {
    object: Object,
    /// `JobComparator.inbox`, the array that each call's keys are copied into.
    inbox: Global<JByteArray<'static>>,
    /// The ids of `JobComparator.compareInbox` and `Tournament.play`. They are cached because
    /// looking up a method takes longer than calling it.
    compare: JMethodID,
    play: JMethodID,
}

impl Comparator {
    pub fn new(env: &mut Env, object: Object) -> Result<Self> {
        let mut method = |class, name| env.get_method_id(class, name, jni_sig!("(II)I"));
        let compare = method(jni_str!("ringmerge/hadoop/JobComparator"), jni_str!("compareInbox"))?;
        let play = method(jni_str!("ringmerge/hadoop/Tournament"), jni_str!("play"))?;
        let inbox = object.byte_array(env, jni_str!("inbox"))?;
        Ok(Self(Arc::new(Shared { object, inbox, compare, play })))
    }
}

impl ForeignOrder for Comparator {
    fn compare(&self, a: &[u8], b: &[u8]) -> Ordering {
        let Shared { object, inbox, compare, .. } = &*self.0;
        or_unwind(|env| {
            inbox.set_region(env, 0, cast_slice(a))?;
            inbox.set_region(env, a.len() as jint, cast_slice(b))?;
            // SAFETY: the Java field that `object` came from has the type `JobComparator`, which
            // declares `int compareInbox(int, int)`.
            Ok(unsafe { call(env, &object.0, *compare, [a.len(), b.len()]) }?.cmp(&0))
        })
    }

    fn tournament(&self, inputs: usize, keys_max: usize) -> Box<dyn Tournament> {
        or_unwind(|env| {
            let signature = jni_sig!("(II)Lringmerge/hadoop/Tournament;");
            let sizes = [inputs, keys_max].map(|size| (size as jint).into());
            let object = self.0.object.call(env, jni_str!("tournament"), signature, &sizes)?.l()?;
            let winners = env.get_field(&object, jni_str!("winners"), jni_sig!("[I"))?.l()?;
            let winners = env.cast_local::<JIntArray>(winners)?;
            let (object, winners) = (env.new_global_ref(object)?, env.new_global_ref(winners)?);
            Ok(Box::new(JavaTournament { object, winners, shared: Arc::clone(&self.0) }))
        })
    }
}

struct JavaTournament {
    object: Global<JObject<'static>>,
    winners: Global<JIntArray<'static>>,
    shared: Arc<Shared>,
}

impl Tournament for JavaTournament {
    fn play(&mut self, input: usize, keys: &[u8], winners: &mut Vec<i32>) {
        or_unwind(|env| {
            self.shared.inbox.set_region(env, 0, cast_slice(keys))?;
            // SAFETY: `JobComparator.tournament` returned `object`, so it is a `Tournament`, which
            // declares `int play(int, int)`.
            let count = unsafe { call(env, &self.object, self.shared.play, [input, keys.len()]) }?;
            let start = winners.len();
            winners.resize(start + count as usize, 0);
            self.winners.get_region(env, 0, &mut winners[start..])
        });
    }
}

/// # Safety
/// `method` must be of `object`'s class, take two ints and return one.
unsafe fn call(
    env: &mut Env,
    object: &JObject,
    method: JMethodID,
    arguments: [usize; 2],
) -> jni::errors::Result<jint> {
    let arguments = arguments.map(|argument| jvalue { i: argument as jint });
    let returned = ReturnType::Primitive(Primitive::Int);
    // SAFETY: the caller guarantees that `object` has this method, of type `int (int, int)`.
    unsafe { env.call_method_unchecked(object, method, returned, &arguments) }?.i()
}

/// `ForeignOrder` cannot return errors, so a Java exception fails the reduce by unwinding.
/// `resume_unwind` skips the panic hook, so nothing is printed.
fn or_unwind<T>(body: impl FnOnce(&mut Env) -> jni::errors::Result<T>) -> T {
    with_java(body).unwrap_or_else(|error| {
        resume_unwind(Box::new(format!("the job's comparator failed: {error}")))
    })
}
