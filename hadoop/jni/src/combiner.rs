//! The job's own combiner, through the Java class `JobCombiner`.

use bytemuck::cast_slice_mut;
use jni::objects::JByteArray;
use jni::sys::jint;
use jni::{jni_sig, jni_str};
use ringmerge::foreign::ForeignCombiner;

use crate::java::{Object, with_java};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

pub struct Combiner(pub Object);

impl ForeignCombiner for Combiner {
    fn write(&mut self, records: &[u8]) -> Result<bool> {
        Ok(with_java(|env| {
            let array = env.byte_array_from_slice(records)?;
            self.0.call(env, jni_str!("write"), jni_sig!("([B)Z"), &[(&array).into()])?.z()
        })?)
    }

    fn combine(&mut self) -> Result<()> {
        Ok(with_java(|env| self.0.call(env, jni_str!("combine"), jni_sig!("()V"), &[])?.v())?)
    }

    fn read(&mut self, into: &mut [u8]) -> Result<usize> {
        Ok(with_java(|env| {
            let limit = [(into.len() as jint).into()];
            let array = self.0.call(env, jni_str!("read"), jni_sig!("(I)[B"), &limit)?.l()?;
            let array = env.cast_local::<JByteArray>(array)?;
            let len = array.len(env)?;
            array.get_region(env, 0, cast_slice_mut(&mut into[..len])).map(|()| len)
        })?)
    }
}
