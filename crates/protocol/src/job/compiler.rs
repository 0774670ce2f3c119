//! What compiling a module takes, worked out before the compiler sees it.
//!
//! Wasmtime has no limit for that and cannot be stopped halfway, so a module that would not fit is
//! refused when it is put in. The compiler works on one function at a time, and keeps the result of
//! each until it links them. The rates are upper bounds on what `bench/compiling.py` measures.

use cloister_graph::Bytes;
use wasmparser::{ElementItems, FunctionBody, Operator, Parser, Payload};

use crate::job::policy::{JobPath, PolicySpec};
use crate::job::{Error, unroll};

pub const MAX_MODULE: Bytes = Bytes(64 << 20);

/// The module is held as it came, unrolled, in an object file, and in the finished image. One more
/// is a margin, since a module of nothing but data measures a little over four.
const COPIES: usize = 5;
/// For the compiler's own tables, whatever the module.
const FIXED_BYTES: usize = 4 << 20;
/// Until linking, for each function, and for each stub through which the host can call one.
const FUNCTION_BYTES: usize = 7 << 10;
/// The next three are for each unit of an instruction's [`weight`]. This stays, as machine code.
const IMAGE_BYTES: usize = 8;
/// Until linking.
const RESULT_BYTES: usize = 40;
/// While its function is being compiled.
const WORKING_BYTES: usize = 500;
/// Likewise, for each pair of a local and a block, since a block may note the value of any local.
const PAIR_BYTES: usize = 8;
/// The weight of a call, and of an instruction that checks bounds and may call the runtime.
const CALL: usize = 5;
const CHECKED_CALL: usize = 40;
/// What the default limit gives each byte of a module.
const DEFAULT_RATE: usize = 64;

/// Of one module, in bytes.
#[derive(Clone, Copy, Debug)]
pub struct Cost {
    /// For as long as the instance lives.
    kept: usize,
    /// Beyond that, while it is compiled.
    passing: usize,
}

/// The `compile_memory` for usual modules of that size in all.
pub fn default_limit(modules: Bytes) -> Bytes {
    Bytes((FIXED_BYTES + DEFAULT_RATE * modules.0).next_multiple_of(1 << 20))
}

/// The least `compile_memory` for modules of those `costs`, in whatever order they are compiled.
pub fn needed(costs: impl Iterator<Item = Cost>, terms: &PolicySpec) -> Bytes {
    let (kept, passing) =
        costs.fold((0, 0), |(kept, passing), cost| (kept + cost.kept, cost.passing.max(passing)));
    Bytes(kept + passing.saturating_sub(terms.run_memory().0))
}

/// Refuses the module at `place` unless all `costs` fit.
pub fn check(
    costs: impl Iterator<Item = Cost>,
    place: &JobPath,
    terms: &PolicySpec,
) -> Result<(), Error> {
    let (needed, limit) = (needed(costs, terms), terms.compile_memory());
    if needed > limit {
        return Err(Error::TooLarge(format!(
            "{place} cannot be compiled within the policy's `compile_memory` of {limit}; set that to \
             at least \"{}\" under [limits]",
            needed.as_argument()
        )));
    }
    Ok(())
}

impl Cost {
    /// What any module of that length takes, which is also enough for [`Cost::of`].
    pub fn least(len: usize) -> Self {
        Self { kept: len, passing: FIXED_BYTES + (COPIES - 1) * len }
    }

    /// One that is not valid takes the least, since it is refused before it is compiled.
    pub fn of(wasm: &[u8]) -> Self {
        let unrolled = unroll::unrolled(wasm);
        let compiled = unrolled.as_deref().unwrap_or(wasm);
        let least = Self::least(wasm.len().max(compiled.len()));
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
            kept: least.kept + IMAGE_BYTES * total + FUNCTION_BYTES / 32 * compiled,
            passing: least.passing + RESULT_BYTES * total + FUNCTION_BYTES * compiled + working,
        })
    }
}

/// Its weight, and its locals times its blocks.
fn measure_function(body: &FunctionBody) -> wasmparser::Result<(usize, usize)> {
    /// More are not valid.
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

/// How many plain instructions it is worth to the compiler, and how many blocks it makes.
fn weight(operator: &Operator) -> (usize, usize) {
    use Operator::*;
    match operator {
        Block { .. } | Else | Br { .. } => (2, 1),
        If { .. } | BrIf { .. } => (4, 2),
        BrTable { targets } => (4 + targets.len() as usize, 1),
        // It checks the deadline.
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
