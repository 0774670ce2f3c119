//! Jobs and functions. Results cross as JSON.

use std::path::PathBuf;
use std::time::Duration;

use cloister_client::Error;
use cloister_client::jobs::functions::StartOptions;
use cloister_client::jobs::{self, JoinOptions, parse_path};
use cloister_protocol::Owner;
use cloister_protocol::job::policy::JobPath;
use cloister_vault::KeyFile;
use pyo3::prelude::*;
use pyo3::types::PyBytes;
use serde_json::json;

use crate::errors::Failure;
use crate::interrupt::{compute, wait};

#[pyclass(frozen)]
struct Party(jobs::Party);

#[pyclass(frozen)]
struct Functions(jobs::functions::Functions);

pub fn add_to(module: &Bound<PyModule>) -> PyResult<()> {
    module.add_function(wrap_pyfunction!(job_identity, module)?)?;
    module.add_function(wrap_pyfunction!(job_check, module)?)?;
    module.add_function(wrap_pyfunction!(job_rehearse, module)?)?;
    module.add_function(wrap_pyfunction!(job_seal, module)?)?;
    module.add_function(wrap_pyfunction!(job_unseal, module)?)?;
    module.add_class::<Party>()?;
    module.add_class::<Functions>()
}

fn placed(files: Vec<(String, PathBuf)>) -> Result<Vec<(JobPath, PathBuf)>, Error> {
    files.into_iter().map(|(path, file)| Ok((parse_path(&path)?, file))).collect()
}

#[pyfunction]
fn job_identity(path: PathBuf) -> Result<String, Failure> {
    Ok(Owner::new(KeyFile::Identity.load_or_create(&path)?.0).public_key().to_string())
}

#[pyfunction]
fn job_check(path: PathBuf) -> Result<(String, String), Failure> {
    let policy = jobs::load_policy(&path)?;
    let (json, text) = jobs::explain(policy.terms(), ("digest", policy.digest().to_string()));
    Ok((json.to_string(), text))
}

#[pyfunction]
fn job_rehearse(
    py: Python,
    policy: PathBuf,
    folder: PathBuf,
    name: Option<String>,
) -> Result<String, Failure> {
    let run = move || {
        cloister_owner::jobs::local::run(jobs::load_policy(&policy)?, &folder, name.as_deref())
    };
    let done = compute(py, run)?;
    Ok(json!(done.programs).to_string())
}

#[pyfunction]
fn job_seal(
    py: Python,
    file: PathBuf,
    output: Option<PathBuf>,
    key: Option<PathBuf>,
) -> Result<PathBuf, Failure> {
    Ok(compute(py, move || cloister_owner::jobs::seal(&file, output.as_deref(), key.as_deref()))?
        .path)
}

#[pyfunction]
fn job_unseal(
    py: Python,
    sealed: PathBuf,
    output: PathBuf,
    key: Option<PathBuf>,
) -> Result<(), Failure> {
    compute(py, move || cloister_owner::jobs::unseal(&sealed, key.as_deref(), &output))
}

#[pymethods]
impl Party {
    #[new]
    fn new(
        py: Python,
        url: &str,
        policy: PathBuf,
        identity: PathBuf,
        trust: Option<PathBuf>,
        instance: Option<String>,
    ) -> Result<Self, Failure> {
        let join = async {
            let (url, policy) = (url.parse().map_err(Error::input)?, jobs::load_policy(&policy)?);
            let joining = JoinOptions {
                policy,
                identity: &identity,
                trust: trust.as_deref(),
                instance: instance.as_deref(),
            };
            jobs::Party::join(&url, joining).await
        };
        wait(py, join).map(Self)
    }

    /// The party's name, the instance's ID, and whether it is simulated.
    fn facts(&self) -> (&str, String, bool) {
        (self.0.name(), self.0.session.instance.id().to_string(), self.0.is_simulated())
    }

    fn put(&self, py: Python, path: &str, bytes: &[u8]) -> Result<(), Failure> {
        wait(py, async { self.0.put(&parse_path(path)?, bytes.to_vec().into()).await }).map(drop)
    }

    fn put_files(
        &self,
        py: Python,
        files: Vec<(String, PathBuf)>,
        complete: bool,
    ) -> Result<(), Failure> {
        wait(py, async { self.0.put_files(&placed(files)?, complete).await }).map(drop)
    }

    fn complete(&self, py: Python, folder: &str) -> Result<(), Failure> {
        wait(py, async { self.0.complete(&parse_path(folder)?).await }).map(drop)
    }

    fn get<'py>(&self, py: Python<'py>, path: &str) -> Result<Bound<'py, PyBytes>, Failure> {
        let bytes =
            wait(py, async { Ok::<_, Error>(self.0.session.get(&parse_path(path)?).await?) })?;
        Ok(PyBytes::new(py, &bytes))
    }

    fn save(&self, py: Python, path: &str, to: PathBuf) -> Result<(), Failure> {
        wait(py, async { self.0.save(&parse_path(path)?, &to).await }).map(drop)
    }

    fn entries(&self, py: Python, folder: &str) -> Result<String, Failure> {
        let entries =
            wait(py, async { Ok::<_, Error>(self.0.session.list(&parse_path(folder)?).await?) })?;
        Ok(json!(entries).to_string())
    }

    fn start(&self, py: Python, name: Option<&str>) -> Result<String, Failure> {
        Ok(wait(py, self.0.start(name))?.0.into())
    }

    fn wait(&self, py: Python, timeout: Option<f64>) -> Result<Option<String>, Failure> {
        let limit = timeout
            .map_or(Ok(Duration::MAX), Duration::try_from_secs_f64)
            .map_err(Failure::input)?;
        let status = wait(py, async {
            tokio::time::timeout(limit, self.0.session.wait()).await.ok().transpose()
        })?;
        Ok(status.map(|status| json!(status).to_string()))
    }

    fn reports(&self, py: Python, name: &str) -> Result<String, Failure> {
        Ok(json!(wait(py, self.0.reports(name))?).to_string())
    }

    fn status(&self, py: Python) -> Result<String, Failure> {
        Ok(json!(wait(py, self.0.session.status())?).to_string())
    }

    fn stop(&self, py: Python) -> Result<(), Failure> {
        wait(py, self.0.session.stop()).map(drop)
    }
}

#[pymethods]
impl Functions {
    #[new]
    fn new(url: &str, identity: PathBuf) -> Result<Self, Failure> {
        Ok(Self(jobs::functions::Functions::new(url.parse().map_err(Failure::input)?, &identity)?))
    }

    fn register(
        &self,
        py: Python,
        function: PathBuf,
        files: Vec<(String, PathBuf)>,
    ) -> Result<String, Failure> {
        Ok(wait(py, async { self.0.register(&function, &placed(files)?).await })?.function)
    }

    fn functions(&self, py: Python) -> Result<String, Failure> {
        Ok(json!(wait(py, self.0.list())?).to_string())
    }

    fn remove(&self, py: Python, function: &str) -> Result<(), Failure> {
        wait(py, self.0.remove(function)).map(drop)
    }

    fn start(
        &self,
        py: Python,
        function: &str,
        parties: Vec<(String, String)>,
        lifetime: Option<u64>,
        trust: PathBuf,
        output: PathBuf,
    ) -> Result<String, Failure> {
        let options = StartOptions {
            function,
            parties,
            lifetime: lifetime.map(Duration::from_secs),
            trust: &trust,
            output: &output,
        };
        Ok(wait(py, self.0.start(options))?.to_string())
    }

    fn instances(&self, py: Python) -> Result<String, Failure> {
        Ok(json!(wait(py, self.0.instances())?).to_string())
    }

    fn stop(&self, py: Python, id: &str) -> Result<(), Failure> {
        wait(py, self.0.stop(id)).map(drop)
    }
}
