//! The handle type and the error handling that all native methods share.
//!
//! Invariant: no panic crosses into the JVM. Each method runs under [`call`], which turns an
//! error or a panic into an `IOException`.

use std::marker::PhantomData;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;

use anyhow::{Result, anyhow};
use jni::errors::ThrowRuntimeExAndDefault;
use jni::strings::JNIString;
use jni::sys::jlong;
use jni::{Env, EnvUnowned};

use crate::exception;

/// The longest wait for a batch. Between waits, Java handles events, progress and interrupts.
pub const WAIT: Duration = Duration::from_millis(100);

/// A pointer to a boxed `T`, which Java holds as a `long`. Java passes it only under the lock of
/// the object that holds it, and never after it has been freed.
#[repr(transparent)]
pub struct Handle<T>(jlong, PhantomData<T>);

impl<T> Handle<T> {
    pub fn new(value: T) -> Self {
        Self(Box::into_raw(Box::new(value)) as jlong, PhantomData)
    }

    pub fn get(&mut self) -> &mut T {
        // SAFETY: the pointer came from `Box::into_raw` in `new`, and Java's lock ensures that this
        // is the only reference.
        unsafe { &mut *(self.0 as *mut T) }
    }

    pub fn free(self) {
        // SAFETY: the pointer is from `Box::into_raw` in `new`, and Java has cleared its copy.
        drop(unsafe { Box::from_raw(self.0 as *mut T) });
    }
}

/// The null handle, which a native method returns when it throws.
impl<T> Default for Handle<T> {
    fn default() -> Self {
        Self(0, PhantomData)
    }
}

pub fn call<'a, T: Default>(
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
