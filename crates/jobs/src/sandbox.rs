//! One program under Wasmtime, within the policy's limits.

use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Instant;

use cloister_engine::Isa;
use cloister_graph::Bytes;
use cloister_protocol::job::policy::{Limits, Native};
use cloister_protocol::job::{Exit, Outcome, unroll};
use wasmtime::{Caller, Config, Engine, Extern, Linker, Module, ResourceLimiter, Store, Trap};

use crate::native::{self, Natives};
use crate::wasi::{self, Exited, Memory, Wasi};

/// The thread that runs programs has this, and room for the native modules above it.
const WASM_STACK: usize = 1 << 20;
pub(crate) const THREAD_STACK: usize = 16 << 20;

/// How a program is kept within its memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Bounds {
    /// By 4 GiB of addresses that fault.
    Guarded,
    /// By a check of each access. SGX has no addresses to spare, and shows faults to the host.
    Checked,
}

pub(crate) struct Sandbox {
    engine: Engine,
    limits: Limits,
    isa: Isa,
}

pub(crate) struct Guest {
    pub wasi: Wasi,
    pub natives: Natives,
    allowance: Allowance,
    memory: Option<wasmtime::Memory>,
}

/// Counts all of a program's memories and tables, but not its code or its stack.
struct Allowance {
    left: usize,
    was_exceeded: bool,
}

/// Defines each function as the method of that name of `$target`, which gets the memory first.
/// `$finish` makes the result an error's number.
macro_rules! define {
    ($linker:ident, $module:expr, $guest:ident => $target:expr, $finish:expr, { $($name:ident($($argument:ident: $type:ty),*);)+ }) => {
        $($linker.func_wrap($module, stringify!($name), move |mut caller: wasmtime::Caller<Guest>, $($argument: $type),*| {
            let (memory, $guest) = Guest::of(&mut caller);
            let done = $target.$name(memory, $($argument),*);
            $finish($guest, stringify!($name), done)
        })?;)+
    };
}
pub(crate) use define;

impl Sandbox {
    pub fn new(limits: Limits, bounds: Bounds, isa: Isa) -> wasmtime::Result<Self> {
        let mut config = Config::new();
        // An image of the memory would be a file of the host's.
        config
            .epoch_interruption(true)
            .memory_init_cow(false)
            .max_wasm_stack(WASM_STACK)
            .wasm_memory64(false);
        if bounds == Bounds::Checked {
            config.signals_based_traps(false).memory_guard_size(0).memory_may_move(false);
            config.memory_reservation(limits.memory.0 as u64).memory_reservation_for_growth(0);
        }
        Ok(Self { engine: Engine::new(&config)?, limits, isa })
    }

    /// Takes Wasm alone, and never machine code.
    pub fn compile(&self, wasm: &[u8]) -> Result<Module, Exit> {
        let compile = || {
            Module::validate(&self.engine, wasm)?;
            // One at the limits of size may pass them once it is unrolled.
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

    pub fn run(&self, module: &Module, wasi: Wasi, allowed: &[Native]) -> Exit {
        let (deadline, natives) =
            (wasi.deadline, Natives::new(self.limits.native_memory, self.isa));
        let allowance = Allowance { left: self.limits.memory.0, was_exceeded: false };
        let mut store = Store::new(&self.engine, Guest { wasi, natives, allowance, memory: None });
        store.limiter(|guest| &mut guest.allowance);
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
                    format!("there is no thread for it: {error}"),
                ),
            }
        });
        // A sleep or a native module that was cut short returns, and the program may then exit.
        if Instant::now() >= deadline {
            let most = humantime::format_duration(self.limits.cpu);
            exit = Exit::abnormal(
                Outcome::OutOfTime,
                format!("the run has used the policy's `cpu` of {most}"),
            );
        } else if store.data().allowance.was_exceeded && !exit.is_success() {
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
        let needed =
            module.imports().filter_map(|import| native::providing(import.module(), import.name()));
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
            _ if store.data().allowance.was_exceeded => Exit::abnormal(Outcome::Unrunnable, ""),
            _ => Exit::abnormal(
                Outcome::Unrunnable,
                format!("{error:#}; it must be a command for wasm32-wasip1"),
            ),
        }
    }
}

impl Guest {
    /// One that exports no memory has an empty one.
    pub fn of<'a>(caller: &'a mut Caller<Self>) -> (Memory<'a>, &'a mut Self) {
        if caller.data().memory.is_none() {
            caller.data_mut().memory = caller.get_export("memory").and_then(Extern::into_memory);
        }
        let (bytes, guest) = match caller.data().memory {
            Some(memory) => memory.data_and_store_mut(caller),
            None => (&mut [][..], caller.data_mut()),
        };
        (Memory(bytes), guest)
    }
}

impl Allowance {
    fn take(&mut self, bytes: usize) -> bool {
        let left = self.left.checked_sub(bytes);
        self.was_exceeded |= left.is_none();
        left.map(|left| self.left = left).is_some()
    }
}

impl ResourceLimiter for Allowance {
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
