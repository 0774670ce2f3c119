//! All 46 functions of WASI preview 1, on the job's files. There are no sockets.

// WASI dictates the functions' arguments.
#![allow(clippy::too_many_arguments)]

mod descriptors;
mod files;
mod numbering;
mod paths;
mod process;

use std::collections::{BTreeMap, HashMap};
use std::time::Instant;

use cloister_protocol::job::policy::Program;
use descriptors::Descriptor;
use numbering::{Cookies, Inodes};
use wasmtime::Linker;

use crate::abi::{GuestState, define};
use crate::files::{Access, Errno, Files, Handle, NodeId, OpenOptions, Tree};
use crate::lock;

pub use process::{Clock, Exited};

const MODULE: &str = "wasi_snapshot_preview1";

type WasiResult = Result<(), Errno>;

/// Everything that one program can see of the outside world.
pub struct Wasi {
    files: Files,
    access: Access,
    descriptors: BTreeMap<u32, Descriptor>,
    inodes: Inodes,
    /// Listing positions for immutable folders, where some entries may be hidden from the program.
    /// Any other folder shows all of its entries or none.
    cookies: HashMap<NodeId, Cookies>,
    /// The arguments. Like the environment's entries, each ends in a NUL.
    args: Vec<String>,
    env: Vec<String>,
    clock: Clock,
    pub deadline: Instant,
    stderr: Handle,
}

impl Wasi {
    /// Takes over one reference to each of the three standard `streams`.
    pub fn new(
        (files, access): (Files, Access),
        (name, program): (&str, &Program),
        streams: [NodeId; 3],
        (clock, deadline): (Clock, Instant),
    ) -> Self {
        [Tree::ROOT, streams[2]].into_iter().for_each(|id| lock(&files).retain(id));
        let args = [name].into_iter().chain(program.args.iter().map(String::as_str));
        Self {
            descriptors: Descriptor::initial(streams),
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

    /// Opens a file for a native module, with the program's permissions.
    pub fn open(&self, path: &str, how: OpenOptions) -> Result<Handle, Errno> {
        let (mut tree, how) = (lock(&self.files), OpenOptions { follows: true, ..how });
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

    /// Removes a file that a native module could not finish.
    pub fn discard(&self, path: &str) {
        let mut tree = lock(&self.files);
        if let Ok(found) =
            self.access.resolve(&tree, Tree::ROOT, path.trim_start_matches('/'), true)
        {
            let _ = self.access.remove(&mut tree, &found, false, self.clock.now());
        }
    }

    /// Writes a native module's error message to the program's standard error.
    pub fn report_error(&mut self, module: &str, problem: &str) {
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

/// Defines the WASI functions.
pub fn add_to<T: GuestState + AsMut<Wasi>>(linker: &mut Linker<T>) -> wasmtime::Result<()> {
    linker.func_wrap(MODULE, "proc_exit", |code: u32| -> wasmtime::Result<()> {
        Err(Exited(code).into())
    })?;
    let finish = |_: &mut T, _, done: WasiResult| done.map_or_else(|errno| errno as u32, |()| 0);
    define! { linker, MODULE, guest => guest.as_mut(), finish, {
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
