//! Scratch volumes in memory, whose operations are slow, short, interrupted and out of order.

use std::cell::RefCell;
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::rc::Rc;
use std::sync::Arc;

use super::world::World;
use crate::io::{DiskFile, Operation, Transfer};
use crate::report::Metrics;

const DIR: &str = "simulated";

/// A volume's fault. It affects only some operations.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Defect {
    /// Writes beyond some offset fail with `ENOSPC`.
    Full,
    WriteFails,
    ReadFails,
    WriteIsLost,
    BitFlips,
}

impl Defect {
    pub const ALL: [Self; 5] =
        [Self::Full, Self::WriteFails, Self::ReadFails, Self::WriteIsLost, Self::BitFlips];

    /// Whether the write itself fails, so that the engine can use another volume instead.
    pub fn is_seen_on_writing(self) -> bool {
        matches!(self, Self::Full | Self::WriteFails)
    }
}

#[derive(Clone, Copy, Debug)]
pub struct VolumeSpec {
    pub alignment: usize,
    pub latency_us: usize,
    pub defect: Option<Defect>,
}

impl VolumeSpec {
    /// A placeholder file, which the engine only resizes. Its reads and writes go to [`Volume::serve`].
    pub fn file(&self) -> DiskFile {
        let mut file = DiskFile::buffered(File::open("/dev/null").unwrap(), DIR.into());
        file.alignment = self.alignment;
        file
    }
}

pub struct Volume {
    world: Rc<World>,
    spec: VolumeSpec,
    full_at: usize,
    bytes: RefCell<Vec<u8>>,
    metrics: Arc<Metrics>,
}

impl Volume {
    pub fn new(world: &Rc<World>, spec: VolumeSpec, metrics: &Arc<Metrics>) -> Rc<Self> {
        Rc::new(Self {
            world: Rc::clone(world),
            spec,
            full_at: world.pick(..20_000),
            bytes: RefCell::default(),
            metrics: Arc::clone(metrics),
        })
    }

    pub async fn serve(self: Rc<Self>, operation: Operation) {
        let mut next = operation.prepare(&self.metrics);
        while let Some(mut operation) = next {
            self.world.sleep_up_to(self.spec.latency_us).await;
            let result = self.transfer(operation.transfer());
            next = operation.handle_result(result, &self.metrics);
        }
    }

    fn transfer(&self, transfer: Transfer<'_>) -> io::Result<usize> {
        let Transfer { file, offset, mut buffer, is_write } = transfer;
        let (world, start) = (&self.world, offset as usize);
        assert!(
            start.is_multiple_of(file.alignment) && buffer.len().is_multiple_of(file.alignment)
        );
        if world.one_in(50) {
            let errno = [libc::EINTR, libc::EAGAIN][world.pick(..2)];
            return Err(io::Error::from_raw_os_error(errno));
        }
        if world.one_in(20) {
            let len = world.pick(file.alignment..=buffer.len());
            buffer = &mut buffer[..len];
        }
        if file.path != Path::new(DIR) {
            world.census.note("a file is merged in place");
            return file.file.read_at(buffer, offset);
        }

        let (mut bytes, end) = (self.bytes.borrow_mut(), start + buffer.len());
        if bytes.len() < end {
            bytes.resize(end, 0);
        }
        let defect = self.spec.defect.filter(|&defect| match defect {
            Defect::Full => is_write && end > self.full_at,
            Defect::WriteFails | Defect::WriteIsLost => is_write && world.one_in(15),
            Defect::ReadFails | Defect::BitFlips => !is_write && world.one_in(15),
        });
        defect.inspect(|defect| world.census.note(defect));
        match defect {
            Some(Defect::Full) => return Err(io::Error::from_raw_os_error(libc::ENOSPC)),
            Some(Defect::WriteFails | Defect::ReadFails) => {
                return Err(io::Error::from_raw_os_error(libc::EIO));
            }
            Some(Defect::WriteIsLost) => {}
            Some(Defect::BitFlips) => {
                buffer.copy_from_slice(&bytes[start..end]);
                buffer[world.pick(..buffer.len())] ^= 1 << world.pick(..8);
            }
            None if is_write => bytes[start..end].copy_from_slice(buffer),
            None => buffer.copy_from_slice(&bytes[start..end]),
        }
        Ok(buffer.len())
    }
}
