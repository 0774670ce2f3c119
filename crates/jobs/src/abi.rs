//! The boundary between a program and the host functions that it calls.

use wasmtime::{Caller, Extern};

use crate::files::Errno;

/// The most buffers that one call reads or writes, as with POSIX's `IOV_MAX`.
const MAX_BUFFERS: u32 = 1024;

/// A program's linear memory. Every access is bounds-checked.
pub struct Memory<'a>(pub &'a mut [u8]);

/// The data of a Wasmtime store in which host functions are defined.
pub trait GuestState: 'static {
    /// Where the program's exported memory is remembered, so that it is looked up only once.
    fn cached_memory(&mut self) -> &mut Option<wasmtime::Memory>;
}

/// Defines host functions in a `Linker<T>`, where `T` is a [`GuestState`].
///
/// Each function calls the method of the same name on `$target`, with the program's memory as its
/// first argument. `$finish` turns the result into an error number.
macro_rules! define {
    ($linker:ident, $module:expr, $guest:ident => $target:expr, $finish:expr, { $($name:ident($($argument:ident: $type:ty),*);)+ }) => {
        $($linker.func_wrap($module, stringify!($name), move |mut caller: wasmtime::Caller<T>, $($argument: $type),*| {
            let (memory, $guest) = $crate::abi::split(&mut caller);
            let result = $target.$name(memory, $($argument),*);
            $finish($guest, stringify!($name), result)
        })?;)+
    };
}
pub(crate) use define;

/// Borrows the caller's memory and its state together. A program that exports no memory gets an
/// empty one.
pub fn split<'a, T: GuestState>(caller: &'a mut Caller<T>) -> (Memory<'a>, &'a mut T) {
    if caller.data_mut().cached_memory().is_none() {
        let export = caller.get_export("memory").and_then(Extern::into_memory);
        *caller.data_mut().cached_memory() = export;
    }
    let (bytes, guest) = match *caller.data_mut().cached_memory() {
        Some(memory) => memory.data_and_store_mut(caller),
        None => (&mut [][..], caller.data_mut()),
    };
    (Memory(bytes), guest)
}

impl Memory<'_> {
    pub fn slice(&self, at: u32, len: u32) -> Result<&[u8], Errno> {
        self.0.get(at as usize..at as usize + len as usize).ok_or(Errno::Fault)
    }

    pub fn slice_mut(&mut self, at: u32, len: u32) -> Result<&mut [u8], Errno> {
        self.0.get_mut(at as usize..at as usize + len as usize).ok_or(Errno::Fault)
    }

    pub fn text(&self, at: u32, len: u32) -> Result<&str, Errno> {
        str::from_utf8(self.slice(at, len)?).map_err(|_| Errno::IllegalSequence)
    }

    /// Reads element `index` of the array at `at`, whose elements have `N` bytes.
    pub fn record<const N: usize>(&self, at: u32, index: u32) -> Result<[u8; N], Errno> {
        let rest = self.0.get(at as usize + index as usize * N..).unwrap_or_default();
        rest.first_chunk().copied().ok_or(Errno::Fault)
    }

    /// Reads the address and the length in element `index` of an `iovec` array.
    pub fn buffer(&self, at: u32, index: u32) -> Result<[u32; 2], Errno> {
        self.record::<8>(at, index).map(bytemuck::cast)
    }

    /// Returns how many buffers of an `iovec` array to use. Checks them all first, so that a call
    /// does not fail halfway.
    pub fn count_buffers(&self, at: u32, count: u32) -> Result<u32, Errno> {
        let count = count.min(MAX_BUFFERS);
        (0..count).try_for_each(|index| {
            self.buffer(at, index).and_then(|[at, len]| self.slice(at, len)).map(drop)
        })?;
        Ok(count)
    }

    pub fn put(&mut self, at: u32, bytes: &[u8]) -> Result<(), Errno> {
        self.slice_mut(at, bytes.len() as u32).map(|to| to.copy_from_slice(bytes))
    }

    pub fn put_u32(&mut self, at: u32, value: u32) -> Result<(), Errno> {
        self.put(at, &value.to_le_bytes())
    }

    /// Writes a WASI structure. Its fields are aligned 64-bit words, or smaller fields packed into
    /// one.
    pub fn put_words(&mut self, at: u32, words: &[u64]) -> Result<(), Errno> {
        self.put(at, bytemuck::cast_slice(words))
    }
}
