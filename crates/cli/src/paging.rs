//! Lets the engine take its memory from an emulated EPC.

use std::ffi::OsString;
use std::io;
use std::ops::{Deref, DerefMut};
use std::path::PathBuf;
use std::sync::Arc;

use cloister_client::ErrorKind;
use cloister_engine::{Mapping, Memory};
use cloister_graph::Bytes;
use cloister_owner::Error;
use cloister_platform::epc::{Epc, Region};

#[derive(clap::Args)]
pub struct EpcArgs {
    /// On the simulated platform: emulate an EPC of this size, where memory beyond it causes real
    /// page faults
    #[arg(long, value_name = "SIZE", requires = "node")]
    epc: Option<Bytes>,
    /// A file that stands for the machine. Processes that name the same file share one emulated EPC
    #[arg(long, value_name = "FILE", requires = "epc")]
    node: Option<PathBuf>,
}

struct Emulated<T>(T);

impl EpcArgs {
    /// The EPC's size, and the flags that put another process in the same EPC.
    pub fn flags(&self) -> Option<(Bytes, [OsString; 4])> {
        let (size, node) = self.epc.zip(self.node.as_ref())?;
        Some((size, ["--epc".into(), size.0.to_string().into(), "--node".into(), node.into()]))
    }

    pub fn join(&self, is_simulated: bool, role: &str) -> Result<Option<Epc>, Error> {
        let Some((size, node)) = self.epc.zip(self.node.as_ref()) else { return Ok(None) };
        if !is_simulated {
            return Err(Error::input("--epc is for the simulated platform"));
        }
        Epc::join(node, size.0, role).map(Some).map_err(|error| {
            let is_input = matches!(
                error.kind(),
                io::ErrorKind::InvalidInput | io::ErrorKind::NotFound | io::ErrorKind::IsADirectory
            );
            Error::new(
                if is_input { ErrorKind::Input } else { ErrorKind::System },
                format!("cannot emulate the EPC of {}: {error}", node.display()),
            )
        })
    }
}

pub fn memory(epc: Epc) -> Arc<dyn Memory> {
    Arc::new(Emulated(epc))
}

impl Memory for Emulated<Epc> {
    fn map(&self, len: usize) -> io::Result<Box<dyn Mapping>> {
        Ok(Box::new(Emulated(self.0.map(len)?)))
    }

    fn faults(&self) -> u64 {
        self.0.faults()
    }
}

impl Mapping for Emulated<Region> {
    fn grow(&mut self, len: usize) -> io::Result<()> {
        self.0.commit(len);
        Ok(())
    }

    fn release(&mut self, start: usize) -> io::Result<()> {
        self.0.release(start)
    }
}

impl Deref for Emulated<Region> {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.0
    }
}

impl DerefMut for Emulated<Region> {
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.0
    }
}
