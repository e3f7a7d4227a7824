//! Puts frames into a shard's two files, and knows when the other file may be reused.

use std::rc::Rc;

use bytes::Bytes;

use super::{FrameBuilder, Seed};
use crate::directory::{Directory, Manifest};
use crate::disk::{self, Access, BLOCK, Disk, Durability, File};

/// The most that a file grows by at once.
const GROWTH_BYTES_MAX: u64 = 16 << 20;
/// The first write to a block costs the file system a second one, to its own records. So a small frame that breaks new
/// ground writes zeros ahead of itself, and those that follow only overwrite.
const SMALL_FRAME_BYTES: u64 = 32 << 10;
const ZEROS_BYTES: usize = 256 << 10;

#[repr(align(4096))]
struct Blocks([u8; ZEROS_BYTES]);

static ZEROS: Blocks = Blocks([0; ZEROS_BYTES]);

pub struct Writer {
    disk: Rc<dyn Disk>,
    files: [File; 2],
    witness: File,
    /// The last commit that had anything in it, and the last that the witness has been told of.
    substantial: u64,
    witnessed: Option<u64>,
    allocated: [u64; 2],
    /// How far each file has ever been written.
    touched: [u64; 2],
    /// Where the next frame goes.
    seed: Seed,
    sequence: u64,
    /// The commit at the front of the current file.
    first: u64,
    oldest: u64,
}

impl Writer {
    /// Makes the files of a run that the manifest does not name yet.
    pub async fn create(disk: Rc<dyn Disk>, directory: &Directory, run: &Manifest, shard: u32) -> disk::Result<Self> {
        let (paths, parent) = (directory.journal(run.run, shard), directory.journals());
        let witness = directory.witness(run.run, shard);
        let files = disk.run(move |volume| {
            // An earlier attempt at this run may have left frames here. They have another salt.
            let files = [volume.open(&paths[0], Access::Direct)?, volume.open(&paths[1], Access::Direct)?];
            let witness = volume.open(&witness, Access::Direct)?;
            witness.allocate(0..BLOCK)?;
            volume.sync_dir(&parent).map(|()| (files, witness))
        });
        let seed = Seed { salt: run.salt, shard, side: 0, position: 0 };
        let (files, witness) = files.await?;
        Ok(Self {
            files,
            witness,
            substantial: 0,
            witnessed: None,
            disk,
            allocated: [0; 2],
            touched: [0; 2],
            seed,
            sequence: 0,
            first: 0,
            oldest: 0,
        })
    }

    pub fn allocated_bytes(&self) -> u64 {
        self.allocated.iter().sum()
    }

    /// Makes sure of the space for a frame, and for as much again as the file holds if that can be spared.
    pub async fn reserve(&mut self, frame: &FrameBuilder, can_spare: impl Fn(u64) -> bool) -> disk::Result<()> {
        let (allocated, needed) = (self.allocated[self.seed.side], self.seed.position + frame.size());
        if needed > allocated {
            let ahead = needed.min(GROWTH_BYTES_MAX);
            let target = needed + if can_spare(ahead) { ahead } else { 0 };
            let file = self.files[self.seed.side].clone();
            self.disk.run(move |_| file.allocate(allocated..target)).await?;
            self.allocated[self.seed.side] = target;
        }
        Ok(())
    }

    /// Returns once the frame is durable.
    pub async fn write(&mut self, frame: FrameBuilder) -> disk::Result<()> {
        let (position, size, is_empty) = (self.seed.position, frame.size(), frame.is_empty());
        let (side, end) = (self.seed.side, position + size);
        let mut pieces = vec![frame.finish(self.seed, self.sequence, self.oldest)];
        if end > self.touched[side] {
            let ahead =
                if size <= SMALL_FRAME_BYTES { (self.allocated[side] - end).min(ZEROS_BYTES as u64) } else { 0 };
            pieces.extend((ahead > 0).then(|| Bytes::from_static(&ZEROS.0[..ahead as usize])));
            self.touched[side] = end + ahead;
        }
        self.disk.write(&self.files[side], position, pieces, Durability::Stable).await?;
        self.seed.position += size;
        self.substantial = if is_empty { self.substantial } else { self.sequence };
        self.sequence += 1;
        Ok(())
    }

    /// Notes outside the journal how far it has got, so that losing its end cannot pass for a torn tail. Every commit
    /// so far must be whole. The note needs no sync: a stale or torn one only says less.
    pub async fn tell_witness(&mut self) -> disk::Result<()> {
        if self.witnessed.replace(self.substantial) == Some(self.substantial) {
            return Ok(());
        }
        let note = FrameBuilder::with_capacity(0).finish(
            Seed::of_witness(self.seed.salt, self.seed.shard),
            self.substantial,
            0,
        );
        self.disk.write(&self.witness, 0, vec![note], Durability::Cached).await
    }

    /// Starts over at the front of the other file. A durable frame must have said that it is retired.
    pub fn switch(&mut self) {
        assert!(self.oldest == self.first && self.sequence > self.first, "the other file is still needed");
        self.seed = Seed { side: 1 - self.seed.side, position: 0, ..self.seed };
        self.first = self.sequence;
    }

    /// Has frames say, from the next one on, that the current file is all that recovery needs.
    pub fn retire_other(&mut self) {
        self.oldest = self.first;
    }
}
