//! WASI preview 1: all of its 46 functions, on the job's files. There is no socket to use.

// The functions' arguments are WASI's.
#![allow(clippy::too_many_arguments)]

mod descriptors;
mod files;
mod memory;
mod numbering;
mod paths;
mod process;

use std::collections::{BTreeMap, HashMap};
use std::time::Instant;

use cloister_protocol::job::policy::Program;
use descriptors::Descriptor;
use numbering::{Cookies, Inodes};
use wasmtime::Linker;

use crate::files::{Access, Errno, Files, Handle, Id, Opening, Tree};
use crate::lock;
use crate::sandbox::{Guest, define};

pub use memory::Memory;
pub use process::{Clock, Exited};

const MODULE: &str = "wasi_snapshot_preview1";

type Done = Result<(), Errno>;

/// All that one program has of the world.
pub struct Wasi {
    files: Files,
    access: Access,
    descriptors: BTreeMap<u32, Descriptor>,
    inodes: Inodes,
    /// Of the folders that no program can remove. Any other shows all of its entries, or none.
    cookies: HashMap<Id, Cookies>,
    /// Each ends in a zero.
    args: Vec<String>,
    env: Vec<String>,
    clock: Clock,
    pub deadline: Instant,
    stderr: Handle,
}

impl Wasi {
    /// Takes over a hold on each of the three `streams`.
    pub fn new(
        (files, access): (Files, Access),
        (name, program): (&str, &Program),
        streams: [Id; 3],
        (clock, deadline): (Clock, Instant),
    ) -> Self {
        [Tree::ROOT, streams[2]].into_iter().for_each(|id| lock(&files).hold(id));
        let args = [name].into_iter().chain(program.args.iter().map(String::as_str));
        Self {
            descriptors: Descriptor::first(streams),
            inodes: Inodes::default(),
            cookies: HashMap::new(),
            args: args.map(|argument| format!("{argument}\0")).collect(),
            env: program.env.iter().map(|(name, value)| format!("{name}={value}\0")).collect(),
            stderr: Handle::new(&files, streams[2]),
            files,
            access,
            clock,
            deadline,
        }
    }

    /// Opens a file for a native module, with the program's rights.
    pub fn open(&self, path: &str, how: Opening) -> Result<Handle, Errno> {
        let (mut tree, how) = (lock(&self.files), Opening { follows: true, ..how });
        let (id, _) = self.access.open(
            &mut tree,
            (Tree::ROOT, path.trim_start_matches('/')),
            how,
            self.clock.now(),
        )?;
        let is_folder = tree[id].is_folder();
        drop(tree);
        Some(Handle::new(&self.files, id)).filter(|_| !is_folder).ok_or(Errno::IsFolder)
    }

    /// Removes what a native module could not finish.
    pub fn discard(&self, path: &str) {
        let mut tree = lock(&self.files);
        if let Ok(found) =
            self.access.resolve(&tree, Tree::ROOT, path.trim_start_matches('/'), true)
        {
            let _ = self.access.remove(&mut tree, &found, false, self.clock.now());
        }
    }

    /// Tells the program's standard error why a native module has failed.
    pub fn complain(&mut self, module: &str, problem: &str) {
        let _ = std::io::Write::write(
            &mut self.stderr,
            format!("cloister: {module}: {problem}\n").as_bytes(),
        );
    }
}

impl Drop for Wasi {
    fn drop(&mut self) {
        let mut tree = lock(&self.files);
        self.descriptors.values().for_each(|descriptor| tree.release(descriptor.node));
    }
}

pub fn add_to(linker: &mut Linker<Guest>) -> wasmtime::Result<()> {
    linker.func_wrap(MODULE, "proc_exit", |code: u32| -> wasmtime::Result<()> {
        Err(Exited(code).into())
    })?;
    let finish = |_: &mut Guest, _, done: Done| done.map_or_else(|errno| errno as u32, |()| 0);
    define! { linker, MODULE, guest => guest.wasi, finish, {
        args_get(pointers: u32, texts: u32);
        args_sizes_get(count: u32, bytes: u32);
        environ_get(pointers: u32, texts: u32);
        environ_sizes_get(count: u32, bytes: u32);
        clock_res_get(clock: u32, out: u32);
        clock_time_get(clock: u32, precision: u64, out: u32);
        poll_oneoff(subscriptions: u32, events: u32, count: u32, out: u32);
        proc_raise(signal: u32);
        random_get(at: u32, len: u32);
        sched_yield();

        fd_close(fd: u32);
        fd_fdstat_get(fd: u32, out: u32);
        fd_fdstat_set_flags(fd: u32, flags: u32);
        fd_fdstat_set_rights(fd: u32, base: u64, inheriting: u64);
        fd_prestat_get(fd: u32, out: u32);
        fd_prestat_dir_name(fd: u32, at: u32, len: u32);
        fd_renumber(fd: u32, to: u32);
        sock_accept(fd: u32, flags: u32, out: u32);
        sock_recv(fd: u32, buffers: u32, count: u32, flags: u32, out: u32, out_flags: u32);
        sock_send(fd: u32, buffers: u32, count: u32, flags: u32, out: u32);
        sock_shutdown(fd: u32, how: u32);

        fd_advise(fd: u32, offset: u64, len: u64, advice: u32);
        fd_allocate(fd: u32, offset: u64, len: u64);
        fd_datasync(fd: u32);
        fd_filestat_get(fd: u32, out: u32);
        fd_filestat_set_size(fd: u32, len: u64);
        fd_filestat_set_times(fd: u32, accessed: u64, modified: u64, flags: u32);
        fd_pread(fd: u32, buffers: u32, count: u32, offset: u64, out: u32);
        fd_pwrite(fd: u32, buffers: u32, count: u32, offset: u64, out: u32);
        fd_read(fd: u32, buffers: u32, count: u32, out: u32);
        fd_readdir(fd: u32, at: u32, len: u32, cookie: u64, out: u32);
        fd_seek(fd: u32, offset: i64, whence: u32, out: u32);
        fd_sync(fd: u32);
        fd_tell(fd: u32, out: u32);
        fd_write(fd: u32, buffers: u32, count: u32, out: u32);

        path_create_directory(fd: u32, at: u32, len: u32);
        path_filestat_get(fd: u32, lookup: u32, at: u32, len: u32, out: u32);
        path_filestat_set_times(fd: u32, lookup: u32, at: u32, len: u32, accessed: u64, modified: u64, flags: u32);
        path_link(fd: u32, lookup: u32, at: u32, len: u32, to_fd: u32, to_at: u32, to_len: u32);
        path_open(fd: u32, lookup: u32, at: u32, len: u32, how: u32, base: u64, inheriting: u64, flags: u32, out: u32);
        path_readlink(fd: u32, at: u32, len: u32, to: u32, room: u32, out: u32);
        path_remove_directory(fd: u32, at: u32, len: u32);
        path_rename(fd: u32, at: u32, len: u32, to_fd: u32, to_at: u32, to_len: u32);
        path_symlink(target: u32, target_len: u32, fd: u32, at: u32, len: u32);
        path_unlink_file(fd: u32, at: u32, len: u32);
    }}
    Ok(())
}
