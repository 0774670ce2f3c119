//! Runs a pipeline.
//!
//! Each program runs in a transaction. The host can make a program time out at any moment, and must
//! not be able to use that to show a party half-finished work, or to destroy an earlier run's
//! results.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::{Duration, Instant};

use cloister_protocol::job::policy::{PolicySpec, Step};
use cloister_protocol::job::{Error, Exit, Outcome};
use cloister_vault::cancel::Token;
use wasmtime::Module;

use super::{Job, VerifiedParty, make_folders, require};
use crate::files::{Access, Account, Errno, NodeData, NodeId, OpenOptions, Tree};
use crate::lock;
use crate::sandbox::THREAD_STACK;
use crate::wasi::{Clock, Wasi};

/// How much of the end of standard output and standard error is kept when a program ends
/// abnormally.
const TAIL_BYTES: usize = 64 << 10;
pub(super) const RECORD_BYTES: usize = 2 * TAIL_BYTES + (16 << 10);
const STREAMS: [&str; 2] = ["stdout", "stderr"];

struct Run<'a> {
    job: &'a Job,
    clock: Clock,
    left: Duration,
    exits: Vec<(String, Exit)>,
}

impl Job {
    /// Starts the program or pipeline `name` on a new thread. When the run ends, `ended` gets each
    /// program's exit status.
    pub(crate) fn start(
        self: &Arc<Self>,
        caller: &VerifiedParty,
        name: &str,
        ended: impl FnOnce(Vec<(String, Exit)>) + Send + 'static,
    ) -> Result<(), Error> {
        require(
            self.party(caller).run.iter().any(|run| run == name),
            caller,
            format_args!("run {name:?}"),
        )?;
        let (mut state, mut tree, limits) = (self.idle()?, lock(&self.files), self.terms().limits);
        if state.runs_started == limits.runs {
            let runs =
                if limits.runs == 1 { "once".into() } else { format!("{} times", limits.runs) };
            return Err(Error::Untimely(format!(
                "the job runs only {runs}, and has no run left; start another instance"
            )));
        }
        let missing = self
            .terms()
            .required_inputs(name)
            .into_iter()
            .filter(|input| tree.find(input.path()).is_none());
        let missing: Vec<String> = missing.map(String::from).collect();
        if !missing.is_empty() {
            return Err(Error::Untimely(format!(
                "{name} cannot run before these are uploaded: {}",
                missing.join(", ")
            )));
        }
        let unfinished = self.supplied_inputs.iter().filter(|supply| {
            supply.runs.contains(name)
                && self.awaits((&state, &tree), supply, supply.writer == caller.0)
        });
        let unfinished: Vec<_> =
            unfinished.map(|supply| format!("{}'s {}", supply.writer, supply.job_path)).collect();
        if !unfinished.is_empty() {
            return Err(Error::Untimely(format!(
                "{name} cannot run before these are complete: {}. Their writer puts the whole folder \
                 with `job put PATH=FOLDER`, which resumes, or says so with `job complete`",
                unfinished.join(", ")
            )));
        }
        let (job, steps, token) = (self.clone(), self.terms().steps(name), Token::current());
        let work = move || {
            token.bind_thread();
            let mut run = Run {
                job: &job,
                clock: Clock::start(limits.clock),
                left: limits.cpu,
                exits: Vec::new(),
            };
            run.steps(&steps);
            lock(&job.state).is_running = false;
            ended(run.exits);
        };
        let thread =
            std::thread::Builder::new().name("run".into()).stack_size(THREAD_STACK).spawn(work);
        thread.map_err(|error| Error::System(format!("cannot start the run: {error}")))?;
        state.pending_uploads.drain(..).for_each(|node| tree.release(node));
        (state.runs_started, state.is_running) = (state.runs_started + 1, true);
        // Otherwise an earlier run's records could be mistaken for this one's.
        for (program, _) in self.terms().programs_of(name) {
            remove_records(&mut tree, program);
        }
        Ok(())
    }

    /// Compiles a program's module, or takes it from the cache.
    fn module(&self, program: &str) -> Result<Module, Exit> {
        if let Some(module) = lock(&self.modules).get(program) {
            return Ok(module.clone());
        }
        let tree = lock(&self.files);
        let wasm = tail(&tree, tree.find(PolicySpec::module(program).path()), usize::MAX);
        drop(tree);
        let module = self.sandbox.compile(&wasm);
        cloister_engine::trim_heap();
        module.inspect(|module| _ = lock(&self.modules).insert(program.into(), module.clone()))
    }
}

impl Run<'_> {
    /// Runs `steps` until one fails. Returns whether all succeeded.
    fn steps(&mut self, steps: &[Step]) -> bool {
        steps.iter().all(|step| match step {
            Step::Program(name) => self.program(name),
            Step::Branch(branch) => {
                let exists = lock(&self.job.files).find(branch.if_exists.path()).is_some();
                self.steps(if exists { &branch.then } else { &branch.otherwise })
            }
        })
    }

    fn program(&mut self, name: &str) -> bool {
        let files = &self.job.files;
        let mut tree = lock(files);
        let folder = remove_records(&mut tree, name);
        tree.begin();
        drop(tree);
        let exit = catch_unwind(AssertUnwindSafe(|| self.attempt(name, folder)));
        let exit = exit.unwrap_or_else(|_| {
            Exit::abnormal(Outcome::Trapped, "an internal fault; please report it")
        });

        let (mut tree, mut records) = (lock(files), Vec::new());
        if exit.outcome == Outcome::Exited {
            tree.commit();
        } else {
            let kept = |stream| {
                tail(&tree, tree.find(PolicySpec::record(name, stream).path()), TAIL_BYTES)
            };
            records.extend(STREAMS.map(|stream| (stream, kept(stream))));
            tree.roll_back();
        }
        records.push(("exit", format!("{}\n", serde_json::json!(exit)).into_bytes()));
        for (record, bytes) in records {
            let written = tree
                .create(folder, record, NodeData::file(), Account::SYSTEM)
                .and_then(|id| tree.write(id, 0, &bytes));
            written.expect("records have room of their own");
        }
        let is_success = exit.is_success();
        self.exits.push((name.into(), exit));
        is_success
    }

    fn attempt(&mut self, name: &str, records: NodeId) -> Exit {
        let (Job { files, sandbox, .. }, terms, begun) =
            (self.job, self.job.terms(), Instant::now());
        let module = match self.job.module(name) {
            Ok(module) => module,
            Err(exit) => return exit,
        };
        let (program, start) = (&terms.programs[name], Instant::now());
        let account = self.job.storage[name];
        let access = Access::new(terms, program, account);
        let streams = || {
            let (mut tree, how) =
                (lock(files), OpenOptions { reads: true, follows: true, ..OpenOptions::default() });
            let input = match &program.stdin {
                Some(input) => access.open(&mut tree, (Tree::ROOT, &input.path()[1..]), how, 0)?.0,
                None => tree.make(NodeData::file(), Account::SYSTEM)?,
            };
            let [output, errors] = STREAMS.map(|stream| {
                tree.create(records, stream, NodeData::file(), account)
                    .inspect(|&id| tree.retain(id))
            });
            Ok::<_, Errno>([input, output?, errors?])
        };
        let streams = match streams() {
            Ok(streams) => streams,
            Err(errno) => {
                return Exit::abnormal(
                    Outcome::Unrunnable,
                    format!("its standard streams cannot be opened: {errno}"),
                );
            }
        };
        let wasi = Wasi::new(
            (files.clone(), access),
            (name, program),
            streams,
            (self.clock, start + self.left),
        );
        let exit = sandbox.run(&module, wasi, &program.native);
        self.left = self.left.saturating_sub(start.elapsed());
        Exit {
            seconds: start.elapsed().as_secs_f64(),
            compile_seconds: (start - begun).as_secs_f64(),
            ..exit
        }
    }
}

/// Removes a program's records, and returns their folder.
fn remove_records(tree: &mut Tree, program: &str) -> NodeId {
    let folder = make_folders(tree, &PolicySpec::record(program, "").to_string(), Account::SYSTEM)
        .expect("the policy's folders stay")
        .0;
    STREAMS.into_iter().chain(["exit"]).for_each(|record| tree.unlink(folder, record));
    folder
}

/// Reads at most the last `most` bytes of a file.
pub(super) fn tail(tree: &Tree, file: Option<NodeId>, most: usize) -> Vec<u8> {
    let Some(file) = file else { return Vec::new() };
    let len = tree[file].len();
    let mut bytes = vec![0; most.min(len as usize)];
    tree.read(file, len - bytes.len() as u64, &mut bytes).map_or(Vec::new(), |_| bytes)
}
