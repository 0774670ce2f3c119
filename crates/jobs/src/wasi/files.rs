//! The `fd_*` functions that read, write or inspect an open file or folder.

use super::descriptors::{APPEND, DescriptorKind, file_type, right};
use super::numbering::Cookies;
use super::{Wasi, WasiResult};
use crate::abi::Memory;
use crate::files::{Errno, Node, NodeId, Tree};
use crate::lock;

/// The cookie of a folder's first entry. Cookies 0 and 1 are `.` and `..`.
const FIRST_ENTRY: u64 = 2;

pub(super) fn stat(inode: u64, node: &Node, kind: u64) -> [u64; 8] {
    let [accessed, modified, changed] = node.times;
    [1, inode, kind, node.links.into(), node.len(), accessed, modified, changed]
}

/// Sets the access and modification times. For each, one flag selects the given value, and the next
/// flag selects `now`.
pub(super) fn set_times(node: &mut Node, given: [u64; 2], flags: u32, now: u64) -> WasiResult {
    let choose = |which: usize| match flags >> (2 * which) & 3 {
        0 => Ok(node.times[which]),
        1 => Ok(given[which]),
        2 => Ok(now),
        _ => Err(Errno::Invalid),
    };
    node.times = [choose(0)?, choose(1)?, now];
    Ok(())
}

impl Wasi {
    pub(super) fn fd_read(
        &mut self,
        memory: Memory,
        fd: u32,
        buffers: u32,
        count: u32,
        out: u32,
    ) -> WasiResult {
        let found = self.descriptor(fd, right::READ)?;
        let end =
            read(&lock(&self.files), found.node, found.position, memory, [buffers, count, out])?;
        self.descriptor_mut(fd, 0).map(|found| found.position = end)
    }

    pub(super) fn fd_pread(
        &mut self,
        memory: Memory,
        fd: u32,
        buffers: u32,
        count: u32,
        offset: u64,
        out: u32,
    ) -> WasiResult {
        let node = self.descriptor(fd, right::READ | right::SEEK)?.node;
        read(&lock(&self.files), node, offset, memory, [buffers, count, out]).map(drop)
    }

    pub(super) fn fd_write(
        &mut self,
        memory: Memory,
        fd: u32,
        buffers: u32,
        count: u32,
        out: u32,
    ) -> WasiResult {
        let found = self.descriptor(fd, right::WRITE)?;
        let appends = found.flags & APPEND != 0 || found.role == DescriptorKind::Stream;
        let end = self.write(
            found.node,
            (!appends).then_some(found.position),
            memory,
            [buffers, count, out],
        )?;
        self.descriptor_mut(fd, 0).map(|found| found.position = end)
    }

    pub(super) fn fd_pwrite(
        &mut self,
        memory: Memory,
        fd: u32,
        buffers: u32,
        count: u32,
        offset: u64,
        out: u32,
    ) -> WasiResult {
        let node = self.descriptor(fd, right::WRITE | right::SEEK)?.node;
        self.write(node, Some(offset), memory, [buffers, count, out]).map(drop)
    }

    /// Writes at `offset`, or appends without one. Returns the offset after the last byte written.
    fn write(
        &self,
        node: NodeId,
        offset: Option<u64>,
        mut memory: Memory,
        [buffers, count, out]: [u32; 3],
    ) -> Result<u64, Errno> {
        let (mut tree, mut done) = (lock(&self.files), 0_u32);
        let start = offset.unwrap_or(tree[node].len());
        memory.slice(out, 4)?;
        for index in 0..memory.count_buffers(buffers, count)? {
            let [at, len] = memory.buffer(buffers, index)?;
            let bytes = memory.slice(at, len.min(u32::MAX - done))?;
            match tree.write(node, start + u64::from(done), bytes) {
                Err(errno) if done == 0 => return Err(errno),
                Err(_) => break,
                Ok(()) => done += bytes.len() as u32,
            }
        }
        tree[node].times[1..].fill(self.clock.now());
        memory.put_u32(out, done).map(|()| start + u64::from(done))
    }

    pub(super) fn fd_seek(
        &mut self,
        mut memory: Memory,
        fd: u32,
        offset: i64,
        whence: u32,
        out: u32,
    ) -> WasiResult {
        let found = self
            .descriptor(fd, if (offset, whence) == (0, 1) { right::TELL } else { right::SEEK })?;
        let start = match whence {
            0 => 0,
            1 => found.position,
            2 => lock(&self.files)[found.node].len(),
            _ => return Err(Errno::Invalid),
        };
        let position = (start as i64)
            .checked_add(offset)
            .and_then(|sum| u64::try_from(sum).ok())
            .ok_or(Errno::Invalid)?;
        memory.put_words(out, &[position])?;
        self.descriptor_mut(fd, 0).map(|found| found.position = position)
    }

    pub(super) fn fd_tell(&mut self, memory: Memory, fd: u32, out: u32) -> WasiResult {
        self.fd_seek(memory, fd, 0, 1, out)
    }

    pub(super) fn fd_advise(
        &mut self,
        _: Memory,
        fd: u32,
        _: u64,
        _: u64,
        advice: u32,
    ) -> WasiResult {
        self.descriptor(fd, right::ADVISE)?;
        if advice <= 5 { Ok(()) } else { Err(Errno::Invalid) }
    }

    pub(super) fn fd_allocate(&mut self, _: Memory, fd: u32, offset: u64, len: u64) -> WasiResult {
        let (node, mut tree) = (self.descriptor(fd, right::ALLOCATE)?.node, lock(&self.files));
        let end = offset.saturating_add(len).max(tree[node].len());
        tree.resize(node, end)
    }

    pub(super) fn fd_filestat_set_size(&mut self, _: Memory, fd: u32, len: u64) -> WasiResult {
        let (node, mut tree) = (self.descriptor(fd, right::SET_SIZE)?.node, lock(&self.files));
        tree.resize(node, len).map(|()| tree[node].times[1..].fill(self.clock.now()))
    }

    pub(super) fn fd_datasync(&mut self, _: Memory, fd: u32) -> WasiResult {
        self.descriptor(fd, 0).map(drop)
    }

    pub(super) fn fd_sync(&mut self, memory: Memory, fd: u32) -> WasiResult {
        self.fd_datasync(memory, fd)
    }

    pub(super) fn fd_filestat_get(&mut self, mut memory: Memory, fd: u32, out: u32) -> WasiResult {
        let (found, tree) = (self.descriptor(fd, right::STAT)?, lock(&self.files));
        let (id, kind) = (found.node, found.file_type(&tree[found.node]));
        memory.put_words(out, &stat(self.inodes.of(id), &tree[id], kind))
    }

    pub(super) fn fd_filestat_set_times(
        &mut self,
        _: Memory,
        fd: u32,
        accessed: u64,
        modified: u64,
        flags: u32,
    ) -> WasiResult {
        let found = self.descriptor(fd, right::SET_TIMES)?;
        if !found.is_changeable {
            return Err(Errno::Access);
        }
        set_times(&mut lock(&self.files)[found.node], [accessed, modified], flags, self.clock.now())
    }

    /// A listing that does not fit is cut off in the middle of an entry, as WASI specifies.
    pub(super) fn fd_readdir(
        &mut self,
        mut memory: Memory,
        fd: u32,
        at: u32,
        len: u32,
        cookie: u64,
        out: u32,
    ) -> WasiResult {
        let tree = lock(&self.files);
        let id = self.base(&tree, fd, right::LIST)?;
        let (folder, path) = (tree.folder(id)?, tree.path(id)?);
        let dots = [(0, ".", id), (1, "..", folder.parent().unwrap_or(id))];
        let is_listed = |name: &str| self.access.is_visible(&format!("{path}/{name}"));
        let cookies = match tree[id].is_immutable {
            true => &*self.cookies.entry(id).or_insert_with(|| Cookies::new(folder, is_listed)),
            false => &Cookies::default(),
        };
        let own = folder
            .entries(cookies.number(cookie.saturating_sub(FIRST_ENTRY)))
            .filter(|(_, name, _)| is_listed(name))
            .map(|(number, name, id)| (cookies.position(number) + FIRST_ENTRY, name, id));
        let (room, mut used) = (memory.slice_mut(at, len)?, 0);
        for (number, name, id) in dots.into_iter().filter(|dot| dot.0 >= cookie).chain(own) {
            let head =
                [number + 1, self.inodes.of(id), name.len() as u64 | file_type(&tree[id]) << 32];
            for part in [bytemuck::cast_slice(&head), name.as_bytes()] {
                let len = part.len().min(room.len() - used);
                room[used..][..len].copy_from_slice(&part[..len]);
                used += len;
            }
            if used == room.len() {
                break;
            }
        }
        memory.put_u32(out, used as u32)
    }
}

/// Reads from `start` into the program's buffers. Returns the offset after the last byte read.
fn read(
    tree: &Tree,
    node: NodeId,
    start: u64,
    mut memory: Memory,
    [buffers, count, out]: [u32; 3],
) -> Result<u64, Errno> {
    let mut done = 0_u32;
    for index in 0..memory.count_buffers(buffers, count)? {
        let [at, len] = memory.buffer(buffers, index)?;
        done += tree.read(
            node,
            start + u64::from(done),
            memory.slice_mut(at, len.min(u32::MAX - done))?,
        )? as u32;
    }
    memory.put_u32(out, done).map(|()| start + u64::from(done))
}
