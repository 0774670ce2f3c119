//! Compiles and runs one program with Wasmtime, within the policy's limits.

use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Instant;

use cloister_engine::Isa;
use cloister_graph::Bytes;
use cloister_protocol::job::policy::{Limits, Native};
use cloister_protocol::job::{Exit, Outcome, unroll};
use wasmtime::{Config, Engine, Linker, Module, ResourceLimiter, Store, Trap};

use crate::abi::GuestState;
use crate::native::{self, NativeCall, NativeHost, NativeState};
use crate::wasi::{self, Exited, Wasi};

/// The stack that a program's own code may use.
const WASM_STACK: usize = 1 << 20;
/// The stack of the thread that runs programs: the Wasm stack, plus room for native modules.
pub(crate) const THREAD_STACK: usize = 16 << 20;

/// How a program's memory accesses are kept in bounds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BoundsChecks {
    /// Guard pages: 4 GiB of address space are reserved, and an access out of bounds faults.
    Guarded,
    /// An explicit check before each access. SGX needs this, since it has no address space to spare
    /// and reveals faults to the host.
    Checked,
}

pub(crate) struct Sandbox {
    engine: Engine,
    limits: Limits,
    isa: Isa,
}

/// The data of one program's Wasmtime store.
struct Guest {
    wasi: Wasi,
    natives: NativeState,
    limiter: MemoryLimiter,
    memory: Option<wasmtime::Memory>,
}

/// Limits the total size of a program's memories and tables. It does not count code or the stack.
struct MemoryLimiter {
    left: usize,
    was_exceeded: bool,
}

impl Sandbox {
    pub fn new(limits: Limits, bounds: BoundsChecks, isa: Isa) -> wasmtime::Result<Self> {
        let mut config = Config::new();
        // A copy-on-write image of the memory would be a file that the host can read.
        config
            .epoch_interruption(true)
            .memory_init_cow(false)
            .max_wasm_stack(WASM_STACK)
            .wasm_memory64(false);
        if bounds == BoundsChecks::Checked {
            config.signals_based_traps(false).memory_guard_size(0).memory_may_move(false);
            config.memory_reservation(limits.memory.0 as u64).memory_reservation_for_growth(0);
        }
        Ok(Self { engine: Engine::new(&config)?, limits, isa })
    }

    /// Validates and compiles a Wasm module. It never accepts precompiled machine code.
    pub fn compile(&self, wasm: &[u8]) -> Result<Module, Exit> {
        let compile = || {
            Module::validate(&self.engine, wasm)?;
            // A module near Wasm's size limits may exceed them once unrolled. Then use the
            // original.
            let unrolled = unroll::unrolled(wasm).ok();
            let module = unrolled.and_then(|wasm| Module::from_binary(&self.engine, &wasm).ok());
            module.map_or_else(|| Module::from_binary(&self.engine, wasm), Ok)
        };
        compile().map_err(|error| {
            Exit::abnormal(
                Outcome::Unrunnable,
                format!("it is not a Wasm module that can run here: {error:#}"),
            )
        })
    }

    /// Makes the program that is running trap.
    pub fn interrupt(&self) {
        self.engine.increment_epoch();
    }

    /// Runs `module` to its end or its deadline. It may import only the `allowed` native modules.
    pub fn run(&self, module: &Module, wasi: Wasi, allowed: &[Native]) -> Exit {
        let (deadline, natives) =
            (wasi.deadline, NativeState::new(self.limits.native_memory, self.isa));
        let limiter = MemoryLimiter { left: self.limits.memory.0, was_exceeded: false };
        let mut store = Store::new(&self.engine, Guest { wasi, natives, limiter, memory: None });
        store.limiter(|guest| &mut guest.limiter);
        store.set_epoch_deadline(1);
        let mut exit = std::thread::scope(|scope| {
            let (_running, ended) = mpsc::channel::<()>();
            let watch = move || {
                if ended.recv_timeout(deadline.saturating_duration_since(Instant::now()))
                    == Err(RecvTimeoutError::Timeout)
                {
                    self.interrupt();
                }
            };
            match std::thread::Builder::new().name("deadline".into()).spawn_scoped(scope, watch) {
                Ok(_) => self.start(module, &mut store, allowed),
                Err(error) => Exit::abnormal(
                    Outcome::Unrunnable,
                    format!("cannot start a thread for it: {error}"),
                ),
            }
        });
        // At the deadline, a sleep or a native module returns early, and the program may then exit
        // normally. That still counts as a timeout.
        if Instant::now() >= deadline {
            let most = humantime::format_duration(self.limits.cpu);
            exit = Exit::abnormal(
                Outcome::OutOfTime,
                format!("the run has used the policy's `cpu` of {most}"),
            );
        } else if store.data().limiter.was_exceeded && !exit.is_success() {
            let (most, gap): (Bytes, _) =
                (self.limits.memory, if exit.detail.is_empty() { "" } else { "; " });
            exit.detail = format!(
                "it asked for more than the policy's `memory` of {most}{gap}{}",
                exit.detail
            );
        }
        exit
    }

    fn start(&self, module: &Module, store: &mut Store<Guest>, allowed: &[Native]) -> Exit {
        let mut linker = Linker::new(&self.engine);
        let needed = module
            .imports()
            .filter_map(|import| native::module_of_import(import.module(), import.name()));
        if let Some(name) =
            needed.filter(|native| !allowed.contains(native)).map(Native::name).next()
        {
            let detail = format!(
                "it uses the native module {name:?}, which its `native` in the policy does not list"
            );
            return Exit::abnormal(Outcome::Unrunnable, detail);
        }
        let run = || {
            wasi::add_to(&mut linker)?;
            allowed
                .iter()
                .try_for_each(|&module| native::add_to(linker.allow_shadowing(true), module))?;
            let instance = linker.instantiate(&mut *store, module)?;
            instance.get_typed_func::<(), ()>(&mut *store, "_start")?.call(&mut *store, ())
        };
        let Err(error) = { run }() else { return Exit::code(0) };
        match (error.downcast_ref::<Exited>(), error.downcast_ref::<Trap>()) {
            (Some(Exited(code)), _) => Exit::code(*code),
            (_, Some(trap)) => Exit::abnormal(Outcome::Trapped, format!("{trap}\n{error}")),
            _ if store.data().limiter.was_exceeded => Exit::abnormal(Outcome::Unrunnable, ""),
            _ => Exit::abnormal(
                Outcome::Unrunnable,
                format!("{error:#}; it must be a command for wasm32-wasip1"),
            ),
        }
    }
}

impl GuestState for Guest {
    fn cached_memory(&mut self) -> &mut Option<wasmtime::Memory> {
        &mut self.memory
    }
}

impl AsMut<Wasi> for Guest {
    fn as_mut(&mut self) -> &mut Wasi {
        &mut self.wasi
    }
}

impl NativeHost for Guest {
    fn native_call(&mut self) -> NativeCall<'_> {
        NativeCall { wasi: &mut self.wasi, natives: &mut self.natives }
    }
}

impl MemoryLimiter {
    fn take(&mut self, bytes: usize) -> bool {
        let left = self.left.checked_sub(bytes);
        self.was_exceeded |= left.is_none();
        left.map(|left| self.left = left).is_some()
    }
}

impl ResourceLimiter for MemoryLimiter {
    fn memory_growing(
        &mut self,
        now: usize,
        wanted: usize,
        most: Option<usize>,
    ) -> wasmtime::Result<bool> {
        Ok(most.is_none_or(|most| wanted <= most) && self.take(wanted - now))
    }

    fn table_growing(
        &mut self,
        now: usize,
        wanted: usize,
        most: Option<usize>,
    ) -> wasmtime::Result<bool> {
        Ok(most.is_none_or(|most| wanted <= most)
            && self.take((wanted - now).saturating_mul(size_of::<usize>())))
    }

    fn memories(&self) -> usize {
        4
    }
}
