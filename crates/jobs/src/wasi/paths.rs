//! The `path_*` functions, which take a path relative to an open folder.

use cloister_protocol::job::policy::MAX_PATH_BYTES;

use super::descriptors::{Descriptor, DescriptorKind, MAX_OPEN, check_flags, file_type, right};
use super::files::{set_times, stat};
use super::{Wasi, WasiResult};
use crate::abi::Memory;
use crate::files::{Errno, NodeData, NodeId, OpenOptions, Resolved, Tree};
use crate::lock;

const FOLLOW: u32 = 1;

impl Wasi {
    /// The folder that `fd` refers to, if the descriptor has `rights`.
    pub(super) fn base(&self, tree: &Tree, fd: u32, rights: u64) -> Result<NodeId, Errno> {
        let found = self.descriptor(fd, 0)?;
        tree.folder(found.node)?;
        found.require(rights).map(|()| found.node)
    }

    fn find(
        &self,
        memory: &Memory,
        [fd, at, len]: [u32; 3],
        lookup: u32,
        rights: u64,
    ) -> Result<Resolved, Errno> {
        let tree = lock(&self.files);
        self.access.resolve(
            &tree,
            self.base(&tree, fd, rights)?,
            memory.text(at, len)?,
            lookup & FOLLOW != 0,
        )
    }

    pub(super) fn path_open(
        &mut self,
        mut memory: Memory,
        fd: u32,
        lookup: u32,
        at: u32,
        len: u32,
        how: u32,
        base: u64,
        inheriting: u64,
        flags: u32,
        out: u32,
    ) -> WasiResult {
        let [creates, wants_folder, is_exclusive, truncates] =
            [1, 2, 4, 8].map(|flag| how & flag != 0);
        let needed = right::OPEN
            | if creates { right::CREATE_FILE } else { 0 }
            | if truncates { right::PATH_SET_SIZE } else { 0 };
        let mut tree = lock(&self.files);
        let (folder, most) = (self.base(&tree, fd, needed)?, self.descriptor(fd, 0)?.inheriting);
        let (rights, flags) = (base & most, check_flags(flags)?);
        let number = (0..MAX_OPEN as u32)
            .find(|number| !self.descriptors.contains_key(number))
            .ok_or(Errno::TooManyOpen)?;
        memory.slice(out, 4)?;
        let (reads, writes, follows) =
            (rights & right::READ != 0, rights & right::WRITE != 0, lookup & FOLLOW != 0);
        let how =
            OpenOptions { reads, writes, creates, is_exclusive, truncates, wants_folder, follows };
        let (node, found) =
            self.access.open(&mut tree, (folder, memory.text(at, len)?), how, self.clock.now())?;
        let is_changeable = self.access.may_change(&tree, &found);
        let rights = rights
            & match tree[node].is_folder() {
                true => right::OF_FOLDER,
                false if is_changeable => right::OF_FILE,
                false => right::OF_FILE & !right::CHANGING,
            };
        let (role, inheriting) = (DescriptorKind::Plain, inheriting & most);
        self.descriptors.insert(
            number,
            Descriptor { node, role, position: 0, flags, rights, inheriting, is_changeable },
        );
        memory.put_u32(out, number)
    }

    pub(super) fn path_create_directory(
        &mut self,
        memory: Memory,
        fd: u32,
        at: u32,
        len: u32,
    ) -> WasiResult {
        let found = self.find(&memory, [fd, at, len], 0, right::CREATE_FOLDER)?;
        self.access
            .create(&mut lock(&self.files), &found, NodeData::folder(), self.clock.now())
            .map(drop)
    }

    pub(super) fn path_symlink(
        &mut self,
        memory: Memory,
        target: u32,
        target_len: u32,
        fd: u32,
        at: u32,
        len: u32,
    ) -> WasiResult {
        let target = memory.text(target, target_len)?;
        if target.len() > MAX_PATH_BYTES {
            return Err(Errno::NameTooLong);
        } else if target.starts_with('/') {
            return Err(Errno::NotPermitted);
        }
        let found = self.find(&memory, [fd, at, len], 0, right::SYMLINK)?;
        self.access
            .create(&mut lock(&self.files), &found, NodeData::Link(target.into()), self.clock.now())
            .map(drop)
    }

    pub(super) fn path_readlink(
        &mut self,
        mut memory: Memory,
        fd: u32,
        at: u32,
        len: u32,
        to: u32,
        room: u32,
        out: u32,
    ) -> WasiResult {
        let (found, tree) =
            (self.find(&memory, [fd, at, len], 0, right::READ_LINK)?, lock(&self.files));
        let target = self.access.target(&tree, &found)?.as_bytes();
        let len = room.min(target.len() as u32);
        memory.put(to, &target[..len as usize]).and_then(|()| memory.put_u32(out, len))
    }

    pub(super) fn path_link(
        &mut self,
        memory: Memory,
        fd: u32,
        lookup: u32,
        at: u32,
        len: u32,
        to_fd: u32,
        to_at: u32,
        to_len: u32,
    ) -> WasiResult {
        let from = self.find(&memory, [fd, at, len], lookup, right::LINK_SOURCE)?;
        let to = self.find(&memory, [to_fd, to_at, to_len], 0, right::LINK_TARGET)?;
        self.access.link(&mut lock(&self.files), &from, &to, self.clock.now())
    }

    pub(super) fn path_rename(
        &mut self,
        memory: Memory,
        fd: u32,
        at: u32,
        len: u32,
        to_fd: u32,
        to_at: u32,
        to_len: u32,
    ) -> WasiResult {
        let from = self.find(&memory, [fd, at, len], 0, right::RENAME_SOURCE)?;
        let to = self.find(&memory, [to_fd, to_at, to_len], 0, right::RENAME_TARGET)?;
        self.access.rename(&mut lock(&self.files), &from, &to, self.clock.now())
    }

    pub(super) fn path_remove_directory(
        &mut self,
        memory: Memory,
        fd: u32,
        at: u32,
        len: u32,
    ) -> WasiResult {
        let found = self.find(&memory, [fd, at, len], 0, right::REMOVE_FOLDER)?;
        self.access.remove(&mut lock(&self.files), &found, true, self.clock.now())
    }

    pub(super) fn path_unlink_file(
        &mut self,
        memory: Memory,
        fd: u32,
        at: u32,
        len: u32,
    ) -> WasiResult {
        let found = self.find(&memory, [fd, at, len], 0, right::UNLINK)?;
        self.access.remove(&mut lock(&self.files), &found, false, self.clock.now())
    }

    pub(super) fn path_filestat_get(
        &mut self,
        mut memory: Memory,
        fd: u32,
        lookup: u32,
        at: u32,
        len: u32,
        out: u32,
    ) -> WasiResult {
        let id = self.find(&memory, [fd, at, len], lookup, right::PATH_STAT)?.existing()?;
        let node = &lock(&self.files)[id];
        memory.put_words(out, &stat(self.inodes.of(id), node, file_type(node)))
    }

    pub(super) fn path_filestat_set_times(
        &mut self,
        memory: Memory,
        fd: u32,
        lookup: u32,
        at: u32,
        len: u32,
        accessed: u64,
        modified: u64,
        flags: u32,
    ) -> WasiResult {
        let (found, mut tree) =
            (self.find(&memory, [fd, at, len], lookup, right::PATH_SET_TIMES)?, lock(&self.files));
        let id = found.existing()?;
        if !self.access.may_change(&tree, &found) {
            return Err(Errno::Access);
        }
        set_times(&mut tree[id], [accessed, modified], flags, self.clock.now())
    }
}
