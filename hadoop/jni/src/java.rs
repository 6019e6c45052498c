//! Calls methods of a Java object that the engine keeps.

use anyhow::{Result, anyhow};
use jni::errors::Error;
use jni::objects::{Global, JByteArray, JObject};
use jni::signature::MethodSignature;
use jni::strings::JNIStr;
use jni::{Env, JValue, JValueOwned, JavaVM, jni_sig};

#[derive(Debug)]
pub struct Object(pub Global<JObject<'static>>);

impl Object {
    /// Takes a global reference to `object`. Returns `None` if it is null.
    pub fn keep(env: &Env, object: &JObject) -> Result<Option<Self>> {
        Ok((!object.is_null()).then(|| env.new_global_ref(object)).transpose()?.map(Self))
    }

    pub fn call<'a>(
        &self,
        env: &mut Env<'a>,
        name: &JNIStr,
        signature: MethodSignature,
        arguments: &[JValue],
    ) -> jni::errors::Result<JValueOwned<'a>> {
        env.call_method(&self.0, name, signature, arguments)
    }

    /// Takes a global reference to the `byte[]` in a field, which must be final.
    pub fn byte_array(&self, env: &mut Env, name: &JNIStr) -> Result<Global<JByteArray<'static>>> {
        let array = env.get_field(&self.0, name, jni_sig!("[B"))?.l()?;
        let array = env.cast_local::<JByteArray>(array)?;
        Ok(env.new_global_ref(array)?)
    }
}

/// Runs `body` with this thread attached to the JVM. A Java exception becomes the error.
pub fn with_java<T>(body: impl FnOnce(&mut Env) -> jni::errors::Result<T>) -> Result<T> {
    JavaVM::singleton()?.attach_current_thread_for_scope(body).map_err(|error| match error {
        Error::CaughtJavaException { name, msg, stack, .. } => {
            let place = stack.lines().next().and_then(|frame| frame.split_whitespace().last());
            anyhow!("{name}: {msg}, at {}", place.unwrap_or("an unknown place"))
        }
        error => error.into(),
    })
}
