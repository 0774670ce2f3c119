//! One instance of a job: what each party may do to it, and when. There is no networking here.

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
    JobPath, JobPaths, Party, Policy, PolicySpec, Sha256, SuppliedInput,
};
use cloister_protocol::job::{BLOCK, Error};

use crate::files::{Account, Errno, Files, NodeData, NodeId, Quota, Tree};
use crate::lock;
use crate::sandbox::{BoundsChecks, Sandbox};

pub use local::LocalJob;
pub use transfer::{Download, Upload};

/// One instance of a job: its policy, its files and its sandbox.
pub struct Job {
    policy: Policy,
    pins: BTreeMap<JobPath, Sha256>,
    inputs: JobPaths,
    supplied_inputs: Vec<SuppliedInput>,
    /// For each program that can run, the account of its storage group.
    storage: HashMap<String, Account>,
    files: Files,
    /// Always lock this before `files`. While a run is in progress, nothing else touches the files.
    state: Mutex<JobState>,
    sandbox: Sandbox,
    modules: Mutex<HashMap<String, wasmtime::Module>>,
    end: Instant,
}

/// A party of the job. Holding one proves that the policy has a party of this name.
#[derive(Clone)]
pub(crate) struct VerifiedParty(String);

#[derive(Default)]
struct JobState {
    /// The number of runs that have been started.
    runs_started: u32,
    is_running: bool,
    /// The number of times that an input was replaced.
    replaced: u64,
    /// The nodes of unfinished uploads.
    pending_uploads: Vec<NodeId>,
    /// Which folders each party has begun and completed, by the party's name.
    progress: HashMap<String, folders::FolderProgress>,
    /// The compile cost of each module that has been uploaded.
    costs: BTreeMap<JobPath, Cost>,
}

impl Job {
    /// Reserves the job's storage and starts Wasmtime. The job's lifetime counts from this call.
    pub fn new(policy: Policy, bounds: BoundsChecks, isa: Isa) -> Result<Arc<Self>, Error> {
        let terms = policy.terms();
        let failed = |what, cause: String| Error::System(format!("cannot {what}: {cause}"));
        let groups = terms.storage_groups();
        let accounts = (1 + terms.parties.len()..).map(Account);
        let storage = (groups.iter().zip(accounts))
            .flat_map(|(group, account)| group.iter().map(move |&name| (name.clone(), account)))
            .collect();
        let tree = initial_tree(terms, groups.len())
            .map_err(|error| failed("reserve the job's storage", error.to_string()))?;
        let sandbox = Sandbox::new(terms.limits, bounds, isa)
            .map_err(|error| failed("start Wasmtime", format!("{error:#}")))?;
        let (pins, end, files) =
            (terms.pins(), Instant::now() + terms.limits.lifetime, Arc::new(Mutex::new(tree)));
        Ok(Arc::new(Self {
            inputs: terms.inputs(),
            supplied_inputs: terms.supplied_inputs(),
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

    /// The policy that the job enforces.
    pub fn policy(&self) -> &Policy {
        &self.policy
    }

    /// When the job's lifetime ends.
    pub(crate) fn end(&self) -> Instant {
        self.end
    }

    /// The party with this `key`, which the connection must have proved that it holds.
    pub(crate) fn caller(&self, key: OwnerKey) -> Option<VerifiedParty> {
        let found = self.terms().parties.iter().find(|(_, party)| party.key == Some(key));
        found.map(|(name, _)| VerifiedParty(name.clone()))
    }

    pub(crate) fn status(&self, caller: &VerifiedParty) -> Status {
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
            runs_done: state.runs_started - u32::from(state.is_running),
            runs_left: self.terms().limits.runs - state.runs_started,
            missing,
            seconds_left: self.end.saturating_duration_since(Instant::now()).as_secs(),
        }
    }

    pub(crate) fn check_stop(&self, caller: &VerifiedParty) -> Result<(), Error> {
        require(self.party(caller).stop, caller, format_args!("stop the job"))
    }

    fn terms(&self) -> &PolicySpec {
        self.policy.terms()
    }

    fn party(&self, caller: &VerifiedParty) -> &Party {
        &self.terms().parties[&caller.0]
    }

    /// Locks the state, or fails if a run is in progress. Nobody may see a run's files before it
    /// ends.
    fn idle(&self) -> Result<MutexGuard<'_, JobState>, Error> {
        let state = Some(lock(&self.state)).filter(|state| !state.is_running);
        state.ok_or_else(|| Error::Busy("the job is running; wait for it to end".into()))
    }
}

impl VerifiedParty {
    pub(crate) fn name(&self) -> &str {
        &self.0
    }
}

fn require(
    is_allowed: bool,
    VerifiedParty(name): &VerifiedParty,
    action: std::fmt::Arguments,
) -> Result<(), Error> {
    if is_allowed {
        Ok(())
    } else {
        Err(Error::Denied(format!("the policy does not let {name} {action}")))
    }
}

/// Builds the initial tree, with every folder that the policy names. Its accounts are the system's,
/// then one for each party, then one for each storage group.
fn initial_tree(terms: &PolicySpec, groups: usize) -> std::io::Result<Tree> {
    let room = |bytes: usize| Quota { blocks: bytes.div_ceil(BLOCK), entries: terms.limits.files };
    let system =
        Quota { blocks: terms.programs.len() * run::RECORD_BYTES / BLOCK, entries: usize::MAX / 2 };
    let parties = terms.parties.values().map(|party| room(party.room().0));
    let programs = std::iter::repeat_n(room(terms.limits.storage.0), groups);
    let mut tree = Tree::new([system].into_iter().chain(parties).chain(programs).collect())?;
    for job_path in terms.named_paths() {
        make_folders(&mut tree, &job_path.to_string(), Account::SYSTEM)?;
    }
    Ok(tree)
}

/// Creates the folders before the last slash of `path`, and makes them immutable. Returns the
/// innermost folder, and the name after that slash.
fn make_folders<'a>(
    tree: &mut Tree,
    path: &'a str,
    account: Account,
) -> Result<(NodeId, &'a str), Errno> {
    let ((folders, name), mut at) = (path.rsplit_once('/').ok_or(Errno::Invalid)?, Tree::ROOT);
    for name in folders.split('/').skip(1) {
        at = match tree.folder(at)?.get(name) {
            Some(id) => tree.folder(id).map(|_| id)?,
            None => tree.create(at, name, NodeData::folder(), account)?,
        };
        tree[at].is_immutable = true;
    }
    Ok((at, name))
}
