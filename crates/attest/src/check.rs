//! The record of what was checked, so that a verdict can be explained to a person.

use std::fmt::{self, Display};

use serde::Serialize;

/// The result of one comparison made while verifying.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Check {
    /// What was checked, such as `root certificate`.
    pub name: String,
    /// Whether it passed.
    pub outcome: Outcome,
    /// The value that would pass, as text.
    pub expected: String,
    /// The value that was there, as text.
    pub found: String,
    /// For a failure: what it means, and how to fix it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub problem: Option<String>,
}

/// How a [`Check`] ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Outcome {
    /// The value is acceptable.
    Passed,
    /// The value is not acceptable, so the whole verification fails.
    Failed,
    /// There was nothing to compare, and the policy does not require this check.
    Unchecked,
}

/// The checks of one verification, in the order in which they ran.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Checks(Vec<Check>);

/// A list of checks of which at least one failed. It displays as the first failure.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Refusal(Checks);

impl Checks {
    /// Records a check. Returns `None` if it failed, so that `?` skips the checks that depend on
    /// it.
    pub fn require(
        &mut self,
        name: &str,
        passed: bool,
        (expected, found): (impl Display, impl Display),
        problem: impl Display,
    ) -> Option<()> {
        self.0.push(Check {
            name: name.into(),
            outcome: if passed { Outcome::Passed } else { Outcome::Failed },
            expected: expected.to_string(),
            found: found.to_string(),
            problem: (!passed).then(|| problem.to_string()),
        });
        passed.then_some(())
    }

    /// Records whether a step succeeded, and returns its value. Its error is shown as what was
    /// found.
    pub fn attempt<T>(
        &mut self,
        name: &str,
        expected: &str,
        result: Result<T, impl Display>,
        problem: &str,
    ) -> Option<T> {
        let found = result.as_ref().map_or_else(ToString::to_string, |_| "as expected".into());
        self.require(name, result.is_ok(), (expected, found), problem);
        result.ok()
    }

    /// Records that a check could not be made.
    pub fn unchecked(&mut self, name: &str, (expected, found): (impl Display, impl Display)) {
        let (expected, found) = (expected.to_string(), found.to_string());
        let outcome = Outcome::Unchecked;
        self.0.push(Check { name: name.into(), outcome, expected, found, problem: None });
    }

    /// Adds `others`, with `subject` before each name.
    pub fn include(&mut self, subject: &str, others: &Self) {
        let named =
            |check: &Check| Check { name: format!("{subject}: {}", check.name), ..check.clone() };
        self.0.extend(others.0.iter().map(named));
    }

    /// Adds `others` unchanged.
    pub fn append(&mut self, others: &Self) {
        self.0.extend_from_slice(&others.0);
    }

    /// The checks, in order.
    pub fn iter(&self) -> impl Iterator<Item = &Check> {
        self.0.iter()
    }

    /// The first check that failed.
    pub fn failure(&self) -> Option<&Check> {
        self.iter().find(|check| check.outcome == Outcome::Failed)
    }

    /// Turns the list into an error if any check failed.
    pub fn passed(self) -> Result<Self, Refusal> {
        if self.failure().is_some() { Err(Refusal(self)) } else { Ok(self) }
    }
}

impl Refusal {
    /// Every check that ran, including those that passed.
    pub fn checks(&self) -> &Checks {
        &self.0
    }

    /// The first check that failed.
    pub fn cause(&self) -> &Check {
        self.0.failure().expect("a refusal has a failed check")
    }
}

/// Joins the items with commas, or gives `none` if there are no items.
pub(crate) fn list(items: impl IntoIterator<Item = impl Display>) -> String {
    let items: Vec<String> = items.into_iter().map(|item| item.to_string()).collect();
    if items.is_empty() { "none".into() } else { items.join(", ") }
}

impl Display for Checks {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        for Check { name, outcome, expected, found, .. } in self.iter() {
            let mark = match outcome {
                Outcome::Passed => "ok",
                Outcome::Failed => "FAIL",
                Outcome::Unchecked => "--",
            };
            writeln!(f, "{mark:5}{name}\n       expected {expected}\n       found    {found}")?;
        }
        Ok(())
    }
}

impl Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Check { name, expected, found, problem, .. } = self.cause();
        let problem = problem.as_deref().unwrap_or_default();
        write!(f, "{problem} ({name}: expected {expected}; found {found})")
    }
}

impl std::error::Error for Refusal {}
