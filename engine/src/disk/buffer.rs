//! Memory that direct I/O accepts.

use std::alloc::{self, Layout};
use std::mem::MaybeUninit;
use std::ops::{Deref, DerefMut};
use std::ptr::NonNull;

use bytes::Bytes;

use super::BLOCK;

/// Like a `Vec<u8>`, but it starts on a block boundary and its capacity is whole blocks.
pub struct Buffer {
    start: NonNull<u8>,
    /// Bytes below this are initialised.
    len: usize,
    capacity: usize,
}

// SAFETY: a buffer is the only owner of its allocation.
unsafe impl Send for Buffer {}

impl Buffer {
    pub fn with_capacity(capacity: usize) -> Self {
        let capacity = capacity.max(1).next_multiple_of(BLOCK as usize);
        // SAFETY: the layout's size is not zero.
        let start = NonNull::new(unsafe { alloc::alloc(layout(capacity)) });
        Self { start: start.unwrap_or_else(|| alloc::handle_alloc_error(layout(capacity))), len: 0, capacity }
    }

    pub fn capacity(&self) -> usize {
        self.capacity
    }

    pub fn extend_from_slice(&mut self, bytes: &[u8]) {
        self.reserve(bytes.len());
        self.spare()[..bytes.len()].write_copy_of_slice(bytes);
        self.len += bytes.len();
    }

    /// Fills the last block with zeros.
    pub fn pad(&mut self) {
        let missing = self.len.next_multiple_of(BLOCK as usize) - self.len;
        self.extend_from_slice(&[0; BLOCK as usize][..missing]);
    }

    pub fn truncate(&mut self, len: usize) {
        self.len = self.len.min(len);
    }

    pub fn freeze(self) -> Bytes {
        Bytes::from_owner(self)
    }

    pub fn reserve(&mut self, additional: usize) {
        if additional > self.capacity - self.len {
            let mut larger = Self::with_capacity((self.len + additional).max(self.capacity * 2));
            larger.extend_from_slice(self);
            *self = larger;
        }
    }

    pub(super) fn spare(&mut self) -> &mut [MaybeUninit<u8>] {
        // SAFETY: the range lies inside the allocation, and `&mut self` makes the access exclusive.
        unsafe { std::slice::from_raw_parts_mut(self.start.add(self.len).cast().as_ptr(), self.capacity - self.len) }
    }

    /// # Safety
    /// The first `count` bytes of [`Self::spare`] must have been written.
    pub(super) unsafe fn advance(&mut self, count: usize) {
        self.len += count;
    }
}

fn layout(capacity: usize) -> Layout {
    Layout::from_size_align(capacity, BLOCK as usize).expect("a buffer is smaller than the address space")
}

impl Deref for Buffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: bytes below `len` are allocated and initialised.
        unsafe { std::slice::from_raw_parts(self.start.as_ptr(), self.len) }
    }
}

impl DerefMut for Buffer {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as in `deref`, and `&mut self` makes the access exclusive.
        unsafe { std::slice::from_raw_parts_mut(self.start.as_ptr(), self.len) }
    }
}

impl AsRef<[u8]> for Buffer {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        // SAFETY: `start` came from `alloc` with this layout.
        unsafe { alloc::dealloc(self.start.as_ptr(), layout(self.capacity)) }
    }
}
