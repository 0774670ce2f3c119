//! Work that a program hands to Cloister's own code. It reaches files only with that program's
//! rights. `examples/jobs/cloister.h` declares the calls.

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

use crate::files::{Errno, Handle, Opening};
use crate::sandbox::{Guest, define};
use crate::wasi::{Memory, Wasi};

const WASI_NN: &str = "wasi_ephemeral_nn";
const OWN: &str = "cloister";
const MAX_REQUEST_BYTES: u32 = 1 << 20;

type Done = Result<(), Failure>;

pub(crate) struct Natives {
    budget: Bytes,
    isa: Isa,
    /// Of the budget, what models and tensors take.
    held: usize,
    /// It has most of the rest, and is made anew when that shrinks.
    runner: Option<Runner>,
    graphs: Vec<cloister_engine::Model>,
    contexts: Vec<inference::Context>,
}

/// wasi-nn's errors, which Cloister's own calls use too.
#[derive(Clone, Copy)]
enum Code {
    InvalidArgument = 1,
    InvalidEncoding = 2,
    Runtime = 5,
    Unsupported = 6,
    TooLarge = 7,
    NotFound = 8,
}

/// The program gets the code, and its standard error the words.
struct Failure(Code, String);

/// The module that an import belongs to.
pub(crate) fn providing(module: &str, name: &str) -> Option<Native> {
    let mut own = [Native::Train, Native::Average, Native::Unseal].into_iter();
    match module {
        WASI_NN => Some(Native::Infer),
        OWN => own.find(|native| native.name() == name),
        _ => None,
    }
}

pub(crate) fn add_to(linker: &mut Linker<Guest>, module: Native) -> wasmtime::Result<()> {
    match module {
        Native::Infer => {
            define! { linker, WASI_NN, guest => guest, finish, {
                load(parts: u32, count: u32, encoding: u32, target: u32, out: u32);
                load_by_name(at: u32, len: u32, out: u32);
                init_execution_context(graph: u32, out: u32);
                set_input(context: u32, index: u32, tensor: u32);
                compute(context: u32);
                get_output(context: u32, index: u32, at: u32, room: u32, out: u32);
            }}
        }
        Native::Train => {
            define! { linker, OWN, guest => guest, finish, { train(at: u32, len: u32); }}
        }
        Native::Average => {
            define! { linker, OWN, guest => guest, finish, { average(at: u32, len: u32); }}
        }
        Native::Unseal => {
            define! { linker, OWN, guest => guest, finish, { unseal(at: u32, len: u32); }}
        }
    }
    Ok(())
}

fn finish(guest: &mut Guest, name: &str, done: Done) -> u32 {
    let Err(Failure(code, problem)) = done else { return 0 };
    guest.wasi.complain(name, &problem);
    code as u32
}

impl Natives {
    pub fn new(budget: Bytes, isa: Isa) -> Self {
        Self { budget, isa, held: 0, runner: None, graphs: Vec::new(), contexts: Vec::new() }
    }

    /// Makes sure that `bytes` more fit, and says how many do.
    fn make_room(&mut self, bytes: usize) -> Result<usize, Failure> {
        let room = self.budget.0 - self.held;
        let rest = room.checked_sub(bytes).ok_or_else(|| self.too_small(bytes))?;
        self.runner.take_if(|runner| runner.budget().0 > rest);
        Ok(room)
    }

    fn hold(&mut self, bytes: usize) -> Done {
        self.make_room(bytes).map(|_| self.held += bytes)
    }

    fn too_small(&self, more: usize) -> Failure {
        let (budget, needed) = (self.budget, Bytes(self.held.saturating_add(more)).as_argument());
        Failure(
            Code::TooLarge,
            format!("the policy's `native_memory` is {budget}, and this needs at least {needed}"),
        )
    }
}

fn request<T: DeserializeOwned>(memory: &Memory, at: u32, len: u32) -> Result<T, Failure> {
    if len > MAX_REQUEST_BYTES {
        return Err(Failure(
            Code::TooLarge,
            format!("a request has at most {MAX_REQUEST_BYTES} bytes"),
        ));
    }
    serde_json::from_slice(memory.slice(at, len)?)
        .map_err(|error| invalid(format!("the request is wrong: {error}")))
}

fn open(wasi: &Wasi, path: &str) -> Result<Handle, Failure> {
    let opened = wasi.open(path, Opening { reads: true, ..Opening::default() });
    opened.map_err(|errno| Failure(Failure::from(errno).0, format!("cannot read {path}: {errno}")))
}

/// Leaves no file if `write` fails. It must be new, so that no input of the call is overwritten.
fn produce(wasi: &Wasi, path: &str, write: impl FnOnce(&mut Handle) -> Done) -> Done {
    let how = Opening { writes: true, creates: true, is_exclusive: true, ..Opening::default() };
    let mut file =
        wasi.open(path, how).map_err(|errno| invalid(format!("cannot make {path}: {errno}")))?;
    write(&mut file).inspect_err(|_| wasi.discard(path))
}

fn invalid(problem: impl Display) -> Failure {
    Failure(Code::InvalidArgument, problem.to_string())
}

impl From<Errno> for Failure {
    fn from(errno: Errno) -> Self {
        Self(
            if errno == Errno::Absent { Code::NotFound } else { Code::InvalidArgument },
            errno.to_string(),
        )
    }
}

macro_rules! failures {
    ($($source:ty => $code:ident,)+) => {
        $(impl From<$source> for Failure {
            fn from(error: $source) -> Self {
                Self(Code::$code, error.to_string())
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
