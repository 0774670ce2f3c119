//! The table of file descriptors, and WASI's rights. Those can only narrow the policy's
//! permissions.

use std::collections::BTreeMap;

use super::{Wasi, WasiResult};
use crate::abi::Memory;
use crate::files::{Errno, Node, NodeData, NodeId, Tree};
use crate::lock;

pub(super) const MAX_OPEN: usize = 1024;
pub(super) const APPEND: u32 = 1;
const ALL_FLAGS: u32 = 31;

pub(super) mod right {
    pub const DATASYNC: u64 = 1;
    pub const READ: u64 = 1 << 1;
    pub const SEEK: u64 = 1 << 2;
    pub const SET_FLAGS: u64 = 1 << 3;
    pub const SYNC: u64 = 1 << 4;
    pub const TELL: u64 = 1 << 5;
    pub const WRITE: u64 = 1 << 6;
    pub const ADVISE: u64 = 1 << 7;
    pub const ALLOCATE: u64 = 1 << 8;
    pub const CREATE_FOLDER: u64 = 1 << 9;
    pub const CREATE_FILE: u64 = 1 << 10;
    pub const LINK_SOURCE: u64 = 1 << 11;
    pub const LINK_TARGET: u64 = 1 << 12;
    pub const OPEN: u64 = 1 << 13;
    pub const LIST: u64 = 1 << 14;
    pub const READ_LINK: u64 = 1 << 15;
    pub const RENAME_SOURCE: u64 = 1 << 16;
    pub const RENAME_TARGET: u64 = 1 << 17;
    pub const PATH_STAT: u64 = 1 << 18;
    pub const PATH_SET_SIZE: u64 = 1 << 19;
    pub const PATH_SET_TIMES: u64 = 1 << 20;
    pub const STAT: u64 = 1 << 21;
    pub const SET_SIZE: u64 = 1 << 22;
    pub const SET_TIMES: u64 = 1 << 23;
    pub const SYMLINK: u64 = 1 << 24;
    pub const REMOVE_FOLDER: u64 = 1 << 25;
    pub const UNLINK: u64 = 1 << 26;
    pub const POLL: u64 = 1 << 27;

    pub const CHANGING: u64 = WRITE | ALLOCATE | SET_SIZE;
    const ANY: u64 = DATASYNC | SET_FLAGS | SYNC | STAT;
    pub const OF_STREAM: u64 = ANY | POLL;
    pub const OF_FILE: u64 = OF_STREAM | READ | SEEK | TELL | ADVISE | CHANGING | SET_TIMES;
    pub const ALL: u64 = 2 * POLL - 1;
    pub const OF_FOLDER: u64 = ALL & !OF_FILE | ANY | SET_TIMES;
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum DescriptorKind {
    Plain,
    /// Standard input, output or error, which cannot seek.
    Stream,
    /// The root folder, which the program starts with.
    Preopened,
}

pub(super) struct Descriptor {
    pub node: NodeId,
    pub role: DescriptorKind,
    pub position: u64,
    pub flags: u32,
    pub rights: u64,
    pub inheriting: u64,
    /// Whether the policy lets the program change the node.
    pub is_changeable: bool,
}

impl Descriptor {
    /// The descriptors that a program starts with: the three standard streams, and the root folder.
    pub fn initial([input, output, errors]: [NodeId; 3]) -> BTreeMap<u32, Self> {
        let new = |node, role, flags, [rights, inheriting]: [u64; 2]| Self {
            node,
            role,
            position: 0,
            flags,
            rights,
            inheriting,
            is_changeable: false,
        };
        let stream = |node, flags, right| {
            new(node, DescriptorKind::Stream, flags, [right::OF_STREAM | right, 0])
        };
        let streams = [
            stream(input, 0, right::READ),
            stream(output, APPEND, right::WRITE),
            stream(errors, APPEND, right::WRITE),
        ];
        let root = new(Tree::ROOT, DescriptorKind::Preopened, 0, [right::OF_FOLDER, right::ALL]);
        (0..).zip(streams.into_iter().chain([root])).collect()
    }

    pub fn require(&self, rights: u64) -> WasiResult {
        match rights & !self.rights {
            0 => Ok(()),
            _ if self.role == DescriptorKind::Stream
                && rights & (right::SEEK | right::TELL) != 0 =>
            {
                Err(Errno::IllegalSeek)
            }
            // POSIX gives `EBADF` for a file that was not opened for reading or writing.
            missing if missing & (right::READ | right::WRITE) != 0 => Err(Errno::BadDescriptor),
            _ => Err(Errno::NotCapable),
        }
    }

    pub fn file_type(&self, node: &Node) -> u64 {
        if self.role == DescriptorKind::Stream { 0 } else { file_type(node) }
    }
}

pub(super) fn file_type(node: &Node) -> u64 {
    match node.body {
        NodeData::Folder(_) => 3,
        NodeData::File(_) => 4,
        NodeData::Link(_) => 7,
    }
}

pub(super) fn check_flags(flags: u32) -> Result<u32, Errno> {
    Some(flags).filter(|flags| flags & !ALL_FLAGS == 0).ok_or(Errno::Invalid)
}

impl Wasi {
    pub(super) fn descriptor(&self, fd: u32, rights: u64) -> Result<&Descriptor, Errno> {
        let descriptor = self.descriptors.get(&fd).ok_or(Errno::BadDescriptor)?;
        descriptor.require(rights).map(|()| descriptor)
    }

    pub(super) fn descriptor_mut(
        &mut self,
        fd: u32,
        rights: u64,
    ) -> Result<&mut Descriptor, Errno> {
        let descriptor = self.descriptors.get_mut(&fd).ok_or(Errno::BadDescriptor)?;
        descriptor.require(rights).map(|()| descriptor)
    }

    pub(super) fn fd_close(&mut self, _: Memory, fd: u32) -> WasiResult {
        let closed = self.descriptors.remove(&fd).ok_or(Errno::BadDescriptor)?;
        lock(&self.files).release(closed.node);
        Ok(())
    }

    pub(super) fn fd_renumber(&mut self, memory: Memory, fd: u32, to: u32) -> WasiResult {
        self.descriptor(fd, 0)?;
        if fd != to {
            self.fd_close(memory, to)?;
            let moved = self.descriptors.remove(&fd);
            self.descriptors.extend(moved.map(|moved| (to, moved)));
        }
        Ok(())
    }

    pub(super) fn fd_fdstat_get(&mut self, mut memory: Memory, fd: u32, out: u32) -> WasiResult {
        let found = self.descriptor(fd, 0)?;
        let kind = found.file_type(&lock(&self.files)[found.node]);
        memory
            .put_words(out, &[kind | u64::from(found.flags) << 16, found.rights, found.inheriting])
    }

    pub(super) fn fd_fdstat_set_flags(&mut self, _: Memory, fd: u32, flags: u32) -> WasiResult {
        self.descriptor_mut(fd, right::SET_FLAGS)?.flags = check_flags(flags)?;
        Ok(())
    }

    pub(super) fn fd_fdstat_set_rights(
        &mut self,
        _: Memory,
        fd: u32,
        base: u64,
        inheriting: u64,
    ) -> WasiResult {
        let found = self.descriptor_mut(fd, 0)?;
        if base & !found.rights | inheriting & !found.inheriting != 0 {
            return Err(Errno::NotCapable);
        }
        (found.rights, found.inheriting) = (base, inheriting);
        Ok(())
    }

    pub(super) fn fd_prestat_get(&mut self, mut memory: Memory, fd: u32, out: u32) -> WasiResult {
        // The tag for a directory, and the length of the name `/`.
        self.preopened(fd).and_then(|()| memory.put_words(out, &[1 << 32]))
    }

    pub(super) fn fd_prestat_dir_name(
        &mut self,
        mut memory: Memory,
        fd: u32,
        at: u32,
        len: u32,
    ) -> WasiResult {
        self.preopened(fd)?;
        if len == 0 { Err(Errno::NameTooLong) } else { memory.put(at, b"/") }
    }

    pub(super) fn sock_accept(&mut self, _: Memory, fd: u32, _: u32, _: u32) -> WasiResult {
        self.socket(fd)
    }

    pub(super) fn sock_recv(
        &mut self,
        _: Memory,
        fd: u32,
        _: u32,
        _: u32,
        _: u32,
        _: u32,
        _: u32,
    ) -> WasiResult {
        self.socket(fd)
    }

    pub(super) fn sock_send(
        &mut self,
        _: Memory,
        fd: u32,
        _: u32,
        _: u32,
        _: u32,
        _: u32,
    ) -> WasiResult {
        self.socket(fd)
    }

    pub(super) fn sock_shutdown(&mut self, _: Memory, fd: u32, _: u32) -> WasiResult {
        self.socket(fd)
    }

    fn socket(&self, fd: u32) -> WasiResult {
        self.descriptor(fd, 0).and(Err(Errno::NotSocket))
    }

    fn preopened(&self, fd: u32) -> WasiResult {
        if self.descriptor(fd, 0)?.role == DescriptorKind::Preopened {
            Ok(())
        } else {
            Err(Errno::BadDescriptor)
        }
    }
}
