//! One instance of a job: what each party may do to it, and when. It knows no network.

mod folders;
mod local;
mod run;
mod transfer;

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Instant;

use cloister_engine::Isa;
use cloister_protocol::OwnerKey;
use cloister_protocol::job::compiler::Cost;
use cloister_protocol::job::messages::Status;
use cloister_protocol::job::policy::{
    JobPath, JobPaths, Party, Policy, PolicySpec, Sha256, Supply,
};
use cloister_protocol::job::{BLOCK, Error};

use crate::files::{Account, Body, Errno, Files, Id, Room, Tree};
use crate::lock;
use crate::sandbox::{Bounds, Sandbox};

pub use local::LocalJob;
pub use transfer::{Download, Upload};

pub struct Job {
    policy: Policy,
    pins: BTreeMap<JobPath, Sha256>,
    inputs: JobPaths,
    supplies: Vec<Supply>,
    /// For each program that can run, the account of its storage group.
    storage: HashMap<String, Account>,
    files: Files,
    /// It is locked before the files. While a run has those, nothing else touches them.
    state: Mutex<State>,
    sandbox: Sandbox,
    modules: Mutex<HashMap<String, wasmtime::Module>>,
    end: Instant,
}

/// Proof that the policy has a party of this name.
#[derive(Clone)]
pub struct Caller(String);

#[derive(Default)]
struct State {
    started: u32,
    is_running: bool,
    /// Counts the inputs that were replaced.
    replaced: u64,
    /// The nodes of unfinished uploads.
    arriving: Vec<Id>,
    /// By the party's name.
    progress: HashMap<String, folders::Progress>,
    /// Of the modules that are there.
    costs: BTreeMap<JobPath, Cost>,
}

impl Job {
    pub fn new(policy: Policy, bounds: Bounds, isa: Isa) -> Result<Arc<Self>, Error> {
        let terms = policy.terms();
        let failed = |what, cause: String| Error::System(format!("cannot {what}: {cause}"));
        let groups = terms.storage_groups();
        let accounts = (1 + terms.parties.len()..).map(Account);
        let storage = (groups.iter().zip(accounts))
            .flat_map(|(group, account)| group.iter().map(move |&name| (name.clone(), account)))
            .collect();
        let tree = furnish(terms, groups.len())
            .map_err(|error| failed("reserve the job's storage", error.to_string()))?;
        let sandbox = Sandbox::new(terms.limits, bounds, isa)
            .map_err(|error| failed("start Wasmtime", format!("{error:#}")))?;
        let (pins, end, files) =
            (terms.pins(), Instant::now() + terms.limits.lifetime, Arc::new(Mutex::new(tree)));
        Ok(Arc::new(Self {
            inputs: terms.inputs(),
            supplies: terms.supplies(),
            storage,
            policy,
            pins,
            files,
            state: Mutex::default(),
            sandbox,
            modules: Mutex::default(),
            end,
        }))
    }

    pub fn policy(&self) -> &Policy {
        &self.policy
    }

    /// When its lifetime is over.
    pub fn end(&self) -> Instant {
        self.end
    }

    /// The party whose `key` a connection has proved to hold.
    pub fn caller(&self, key: OwnerKey) -> Option<Caller> {
        let found = self.terms().parties.iter().find(|(_, party)| party.key == Some(key));
        found.map(|(name, _)| Caller(name.clone()))
    }

    pub fn status(&self, caller: &Caller) -> Status {
        let state = lock(&self.state);
        let (tree, mut missing) = (lock(&self.files), self.inputs.0.clone());
        missing.retain(|input| tree.find(input.path()).is_none());
        missing.extend(self.awaited((&state, &tree)).cloned());
        missing.sort();
        missing.dedup();
        Status {
            job: self.terms().name.clone(),
            party: caller.0.clone(),
            running: state.is_running,
            runs_done: state.started - u32::from(state.is_running),
            runs_left: self.terms().limits.runs - state.started,
            missing,
            seconds_left: self.end.saturating_duration_since(Instant::now()).as_secs(),
        }
    }

    pub fn check_stop(&self, caller: &Caller) -> Result<(), Error> {
        require(self.party(caller).stop, caller, format_args!("stop the job"))
    }

    fn terms(&self) -> &PolicySpec {
        self.policy.terms()
    }

    fn party(&self, caller: &Caller) -> &Party {
        &self.terms().parties[&caller.0]
    }

    /// A run's files are shown to nobody before it ends.
    fn idle(&self) -> Result<MutexGuard<'_, State>, Error> {
        let state = Some(lock(&self.state)).filter(|state| !state.is_running);
        state.ok_or_else(|| Error::Busy("the job is running; wait for it to end".into()))
    }
}

impl Caller {
    pub fn name(&self) -> &str {
        &self.0
    }
}

fn require(
    is_allowed: bool,
    Caller(name): &Caller,
    action: std::fmt::Arguments,
) -> Result<(), Error> {
    if is_allowed {
        Ok(())
    } else {
        Err(Error::Denied(format!("the policy does not let {name} {action}")))
    }
}

/// A tree with an account for each party and then for each storage group, and with every folder
/// that the policy names.
fn furnish(terms: &PolicySpec, groups: usize) -> std::io::Result<Tree> {
    let room = |bytes: usize| Room { blocks: bytes.div_ceil(BLOCK), entries: terms.limits.files };
    let system =
        Room { blocks: terms.programs.len() * run::RECORD_BYTES / BLOCK, entries: usize::MAX / 2 };
    let parties = terms.parties.values().map(|party| room(party.room().0));
    let programs = std::iter::repeat_n(room(terms.limits.storage.0), groups);
    let mut tree = Tree::new([system].into_iter().chain(parties).chain(programs).collect())?;
    for place in terms.places() {
        make_folders(&mut tree, &place.to_string(), Account::SYSTEM)?;
    }
    Ok(tree)
}

/// Makes and fixes the folders before the last slash of `path`. Gives the last, and the rest.
fn make_folders<'a>(
    tree: &mut Tree,
    path: &'a str,
    account: Account,
) -> Result<(Id, &'a str), Errno> {
    let ((folders, name), mut at) = (path.rsplit_once('/').ok_or(Errno::Invalid)?, Tree::ROOT);
    for name in folders.split('/').skip(1) {
        at = match tree.folder(at)?.get(name) {
            Some(id) => tree.folder(id).map(|_| id)?,
            None => tree.create(at, name, Body::folder(), account)?,
        };
        tree[at].is_fixed = true;
    }
    Ok((at, name))
}
