//! Stands for `userfault` on systems other than Linux, where no EPC can be emulated.
#![allow(unsafe_code)]

use std::io;
use std::time::Duration;

use memmap2::MmapMut;

pub(super) enum Faults {}

impl Faults {
    pub fn open() -> io::Result<Self> {
        Err(io::Error::other("it needs Linux"))
    }

    pub fn map(&self, _: usize) -> io::Result<MmapMut> {
        match *self {}
    }

    pub fn next(&self, _: Duration) -> Option<usize> {
        match *self {}
    }

    pub fn resolve(&self, _: usize) {
        match *self {}
    }
}

pub(super) unsafe fn unmap(_: usize, _: usize) {
    unreachable!("there is no region without `Faults`")
}

pub(super) fn remove(_: &mut MmapMut, _: usize) -> io::Result<()> {
    unreachable!("there is no region without `Faults`")
}
