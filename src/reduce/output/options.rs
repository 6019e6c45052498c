//! The settings of a [`Sink`](super::Sink) that are not part of its format.

use std::{fmt, io};

use super::pipeline::{Executor, Task, TaskQueue};
use crate::format::Codec;

/// Which threads a sink compresses on, and the codec buffer size of its readers. The defaults are
/// the calling thread and Hadoop's default size.
#[derive(Clone)]
pub struct SinkOptions {
    pub(super) codec_buffer_bytes: usize,
    executor: Option<Executor>,
    in_flight_bytes: usize,
}

impl Default for SinkOptions {
    fn default() -> Self {
        Self { codec_buffer_bytes: Codec::BUFFER_BYTES, executor: None, in_flight_bytes: 0 }
    }
}

impl fmt::Debug for SinkOptions {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SinkOptions")
            .field("codec_buffer_bytes", &self.codec_buffer_bytes)
            .field("in_flight_bytes", &self.in_flight_bytes)
            .finish_non_exhaustive()
    }
}

impl SinkOptions {
    /// Sets the `io.compression.codec.snappy.buffersize` (or the LZ4 equivalent) of the output's
    /// readers. Hadoop cannot read a compressed chunk that is larger.
    pub fn codec_buffer_bytes(mut self, bytes: usize) -> Self {
        self.codec_buffer_bytes = bytes;
        self
    }

    /// Compresses on the threads of `executor`. The output's bytes are the same as without it.
    ///
    /// The sink takes up to `in_flight_bytes` beyond
    /// [`Format::memory_bytes`](super::Format::memory_bytes). Each
    /// [`Format::task_bytes`](super::Format::task_bytes) of that keeps one thread busy.
    pub fn executor(mut self, executor: Executor, in_flight_bytes: usize) -> Self {
        (self.executor, self.in_flight_bytes) = (Some(executor), in_flight_bytes);
        self
    }

    pub(super) fn pipeline<T: Task>(
        &self,
        task_bytes: usize,
        new_task: impl Fn() -> io::Result<T> + Send + Sync + 'static,
    ) -> io::Result<TaskQueue<T>> {
        TaskQueue::new(self.executor.clone(), self.in_flight_bytes / task_bytes, new_task)
    }
}
