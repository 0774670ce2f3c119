//! Estimates the memory that compiling a Wasm module takes, before the compiler sees it.
//!
//! Wasmtime has no limit for this and cannot be stopped halfway, so a module that would not fit is
//! refused at upload. The compiler works on one function at a time, and keeps each result until it
//! links them. The constants are upper bounds on what `bench/compiling.py` measures.

use cloister_graph::Bytes;
use wasmparser::{ElementItems, FunctionBody, Operator, Parser, Payload};

use super::unroll;

/// The size of the largest module that a job accepts.
pub const MAX_MODULE: Bytes = Bytes(64 << 20);

/// The module is in memory four times: as uploaded, unrolled, as an object file, and as the linked
/// image. The fifth copy is a margin, since a module with only data measures a little over four.
const COPIES: usize = 5;
/// The compiler's own tables, which do not depend on the module.
const FIXED_BYTES: usize = 4 << 20;
/// Held until linking for each function, and for each trampoline through which the host can call
/// one.
const FUNCTION_BYTES: usize = 7 << 10;
/// Machine code per unit of [`weight`]. It stays in memory after compilation.
const IMAGE_BYTES: usize = 8;
/// Held until linking, per unit of [`weight`].
const RESULT_BYTES: usize = 40;
/// Held while a function is being compiled, per unit of its [`weight`].
const WORKING_BYTES: usize = 500;
/// Held while a function is being compiled, per pair of a local and a basic block, since a block
/// may record the value of any local.
const PAIR_BYTES: usize = 8;
/// The weight of a call.
const CALL: usize = 5;
/// The weight of an instruction that checks bounds and may call the runtime.
const CHECKED_CALL: usize = 40;
/// The bytes of compiler memory that the default limit allows per byte of a module.
const DEFAULT_RATE: usize = 64;

/// An upper bound on the memory that compiling one module takes.
#[derive(Clone, Copy, Debug)]
pub struct Cost {
    /// Bytes that are held for as long as the instance lives.
    retained: usize,
    /// Further bytes that are held only during compilation.
    transient: usize,
}

/// The default `compile_memory`: enough for typical modules of this total size.
pub fn default_limit(modules: Bytes) -> Bytes {
    Bytes((FIXED_BYTES + DEFAULT_RATE * modules.0).next_multiple_of(1 << 20))
}

/// The smallest `compile_memory` for modules with these `costs`, in whatever order they are
/// compiled. The compiler may borrow `run_memory`, since no program runs while it works.
pub fn needed(costs: impl Iterator<Item = Cost>, run_memory: Bytes) -> Bytes {
    let (retained, transient) = costs.fold((0, 0), |(retained, transient), cost| {
        (retained + cost.retained, cost.transient.max(transient))
    });
    Bytes(retained + transient.saturating_sub(run_memory.0))
}

impl Cost {
    /// The lowest cost of any module of `len` bytes. It also covers running [`Cost::of`].
    pub fn minimum(len: usize) -> Self {
        Self { retained: len, transient: FIXED_BYTES + (COPIES - 1) * len }
    }

    /// Estimates the cost of `wasm`. An invalid module gets the lowest cost, since it is refused
    /// before it is compiled.
    pub fn of(wasm: &[u8]) -> Self {
        let unrolled = unroll::unrolled(wasm);
        let compiled = unrolled.as_deref().unwrap_or(wasm);
        let least = Self::minimum(wasm.len().max(compiled.len()));
        Self::measure(compiled, least).unwrap_or(least)
    }

    fn measure(wasm: &[u8], least: Self) -> wasmparser::Result<Self> {
        let (mut functions, mut exposed, mut types, mut total, mut working) = (0, 0, 0, 0, 0);
        // The weight of the function that Wasmtime makes to fill globals, tables and memories.
        let mut startup = 0;
        for payload in Parser::new(0).parse_all(wasm) {
            match payload? {
                Payload::TypeSection(section) => types += section.count() as usize,
                Payload::ExportSection(section) => exposed += section.count() as usize,
                Payload::GlobalSection(section) => {
                    exposed += section.count() as usize;
                    startup += CALL * section.count() as usize;
                }
                Payload::DataSection(section) => startup += CHECKED_CALL * section.count() as usize,
                Payload::ElementSection(section) => {
                    for element in section {
                        let count = match element?.items {
                            ElementItems::Functions(items) => items.count(),
                            ElementItems::Expressions(_, items) => items.count(),
                        } as usize;
                        (exposed, startup) = (exposed + count, startup + CALL * count);
                    }
                }
                Payload::CodeSectionEntry(body) => {
                    let (weight, pairs) = measure_function(&body)?;
                    (functions, total) = (functions + 1, total + weight);
                    working = working.max(WORKING_BYTES * weight + PAIR_BYTES * pairs);
                }
                _ => {}
            }
        }
        (total, working) = (total + startup, working.max(WORKING_BYTES * startup));
        let compiled = functions + exposed.min(functions) + types;
        Ok(Self {
            retained: least.retained + IMAGE_BYTES * total + FUNCTION_BYTES / 32 * compiled,
            transient: least.transient + RESULT_BYTES * total + FUNCTION_BYTES * compiled + working,
        })
    }
}

/// Returns the function's weight, and its number of locals times its number of basic blocks.
fn measure_function(body: &FunctionBody) -> wasmparser::Result<(usize, usize)> {
    /// A function with more locals is invalid.
    const MAX_LOCALS: usize = 50_000;
    let (mut locals, mut total, mut blocks) = (0, 0, 0);
    for group in body.get_locals_reader()? {
        locals = MAX_LOCALS.min(locals + group?.0 as usize);
    }
    for operator in body.get_operators_reader()? {
        let (own, made) = weight(&operator?);
        (total, blocks) = (total + own, blocks + made);
    }
    Ok((total + locals, locals * blocks))
}

/// Returns what `operator` costs the compiler, counted in simple instructions, and the number of
/// basic blocks that it creates.
fn weight(operator: &Operator) -> (usize, usize) {
    use Operator::*;
    match operator {
        Block { .. } | Else | Br { .. } => (2, 1),
        If { .. } | BrIf { .. } => (4, 2),
        BrTable { targets } => (4 + targets.len() as usize, 1),
        // A loop's header checks the deadline.
        Loop { .. } => (24, 5),
        Call { .. } | ReturnCall { .. } | MemoryGrow { .. } => (CALL, 0),
        CallIndirect { .. }
        | ReturnCallIndirect { .. }
        | TableGet { .. }
        | TableSet { .. }
        | TableGrow { .. }
        | TableFill { .. }
        | TableCopy { .. }
        | TableInit { .. }
        | MemoryCopy { .. }
        | MemoryFill { .. }
        | MemoryInit { .. } => (CHECKED_CALL, 3),
        _ => (1, 0),
    }
}
