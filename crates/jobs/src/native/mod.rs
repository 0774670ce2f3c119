//! Native modules: work that a program hands to Cloister's own code. They access files only with
//! the program's permissions. `examples/jobs/cloister.h` declares the calls.

mod averaging;
mod inference;
mod sealed;
mod training;

use std::fmt::Display;

use cloister_engine::{Isa, Runner};
use cloister_graph::Bytes;
use cloister_protocol::job::policy::Native;
use serde::de::DeserializeOwned;
use wasmtime::Linker;

use crate::abi::{GuestState, Memory, define};
use crate::files::{Errno, Handle, OpenOptions};
use crate::wasi::Wasi;

const WASI_NN: &str = "wasi_ephemeral_nn";
const CLOISTER: &str = "cloister";
const MAX_REQUEST_BYTES: u32 = 1 << 20;

type NativeResult = Result<(), NativeError>;

/// What the native modules keep between one program's calls.
pub(crate) struct NativeState {
    /// The policy's `native_memory`.
    budget: Bytes,
    isa: Isa,
    /// The bytes of the budget that models and tensors take.
    reserved: usize,
    /// Takes most of the remaining budget, and is recreated when that shrinks.
    runner: Option<Runner>,
    graphs: Vec<cloister_engine::Model>,
    contexts: Vec<inference::ExecutionContext>,
}

/// What one call of a native module works with.
pub(crate) struct NativeCall<'a> {
    pub wasi: &'a mut Wasi,
    pub natives: &'a mut NativeState,
}

/// The data of a Wasmtime store whose program may call native modules.
pub(crate) trait NativeHost: GuestState {
    fn native_call(&mut self) -> NativeCall<'_>;
}

/// wasi-nn's error codes, which Cloister's own calls use too.
#[derive(Clone, Copy)]
enum ErrorCode {
    InvalidArgument = 1,
    InvalidEncoding = 2,
    Runtime = 5,
    Unsupported = 6,
    TooLarge = 7,
    NotFound = 8,
}

/// A failed call. The program gets the code, and the message goes to its standard error.
struct NativeError(ErrorCode, String);

/// The native module that provides an import, if any does.
pub(crate) fn module_of_import(module: &str, name: &str) -> Option<Native> {
    let mut own = [Native::Train, Native::Average, Native::Unseal].into_iter();
    match module {
        WASI_NN => Some(Native::Infer),
        CLOISTER => own.find(|native| native.name() == name),
        _ => None,
    }
}

/// Defines the functions of one native module.
pub(crate) fn add_to<T: NativeHost>(
    linker: &mut Linker<T>,
    module: Native,
) -> wasmtime::Result<()> {
    match module {
        Native::Infer => {
            define! { linker, WASI_NN, guest => guest.native_call(), finish, {
                load(parts: u32, count: u32, encoding: u32, target: u32, out: u32);
                load_by_name(at: u32, len: u32, out: u32);
                init_execution_context(graph: u32, out: u32);
                set_input(context: u32, index: u32, tensor: u32);
                compute(context: u32);
                get_output(context: u32, index: u32, at: u32, room: u32, out: u32);
            }}
        }
        Native::Train => {
            define! { linker, CLOISTER, guest => guest.native_call(), finish, { train(at: u32, len: u32); }}
        }
        Native::Average => {
            define! { linker, CLOISTER, guest => guest.native_call(), finish, { average(at: u32, len: u32); }}
        }
        Native::Unseal => {
            define! { linker, CLOISTER, guest => guest.native_call(), finish, { unseal(at: u32, len: u32); }}
        }
    }
    Ok(())
}

fn finish(guest: &mut impl NativeHost, name: &str, done: NativeResult) -> u32 {
    let Err(NativeError(code, problem)) = done else { return 0 };
    guest.native_call().wasi.report_error(name, &problem);
    code as u32
}

impl NativeState {
    pub fn new(budget: Bytes, isa: Isa) -> Self {
        Self { budget, isa, reserved: 0, runner: None, graphs: Vec::new(), contexts: Vec::new() }
    }

    /// Checks that `bytes` more fit in the budget, and drops the runner if it is in the way.
    /// Returns the bytes that are free.
    fn make_room(&mut self, bytes: usize) -> Result<usize, NativeError> {
        let room = self.budget.0 - self.reserved;
        let rest = room.checked_sub(bytes).ok_or_else(|| self.too_small(bytes))?;
        self.runner.take_if(|runner| runner.budget().0 > rest);
        Ok(room)
    }

    /// Charges `bytes` to the budget.
    fn reserve(&mut self, bytes: usize) -> NativeResult {
        self.make_room(bytes).map(|_| self.reserved += bytes)
    }

    fn too_small(&self, more: usize) -> NativeError {
        let (budget, needed) =
            (self.budget, Bytes(self.reserved.saturating_add(more)).as_argument());
        NativeError(
            ErrorCode::TooLarge,
            format!("the policy's `native_memory` is {budget}, and this needs at least {needed}"),
        )
    }
}

/// Parses a call's JSON request from the program's memory.
fn request<T: DeserializeOwned>(memory: &Memory, at: u32, len: u32) -> Result<T, NativeError> {
    if len > MAX_REQUEST_BYTES {
        return Err(NativeError(
            ErrorCode::TooLarge,
            format!("a request has at most {MAX_REQUEST_BYTES} bytes"),
        ));
    }
    serde_json::from_slice(memory.slice(at, len)?)
        .map_err(|error| invalid(format!("the request is invalid: {error}")))
}

fn open(wasi: &Wasi, path: &str) -> Result<Handle, NativeError> {
    let opened = wasi.open(path, OpenOptions { reads: true, ..OpenOptions::default() });
    opened.map_err(|errno| {
        NativeError(NativeError::from(errno).0, format!("cannot read {path}: {errno}"))
    })
}

/// Creates the file `path` and calls `write` on it. The file is removed if `write` fails. It must
/// not exist yet, so that no input of the call is overwritten.
fn create_output(
    wasi: &Wasi,
    path: &str,
    write: impl FnOnce(&mut Handle) -> NativeResult,
) -> NativeResult {
    let how =
        OpenOptions { writes: true, creates: true, is_exclusive: true, ..OpenOptions::default() };
    let mut file =
        wasi.open(path, how).map_err(|errno| invalid(format!("cannot make {path}: {errno}")))?;
    write(&mut file).inspect_err(|_| wasi.discard(path))
}

fn invalid(problem: impl Display) -> NativeError {
    NativeError(ErrorCode::InvalidArgument, problem.to_string())
}

impl From<Errno> for NativeError {
    fn from(errno: Errno) -> Self {
        Self(
            if errno == Errno::NotFound { ErrorCode::NotFound } else { ErrorCode::InvalidArgument },
            errno.to_string(),
        )
    }
}

macro_rules! failures {
    ($($source:ty => $code:ident,)+) => {
        $(impl From<$source> for NativeError {
            fn from(error: $source) -> Self {
                Self(ErrorCode::$code, error.to_string())
            }
        })+
    };
}

failures! {
    cloister_vault::Error => Runtime,
    cloister_engine::Error => Runtime,
    cloister_train::Error => Runtime,
    cloister_graph::Error => InvalidArgument,
    cloister_formats::Error => InvalidEncoding,
}
