//! The record of what was checked, so that a verdict can be explained to a person.

use std::fmt::{self, Display};

use serde::Serialize;

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Check {
    pub name: String,
    pub outcome: Outcome,
    pub expected: String,
    pub found: String,
    /// For a failure: what it means, and what would mend it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub problem: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Outcome {
    Passed,
    Failed,
    /// It could not be checked, and nothing asked for it.
    Unchecked,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Checks(Vec<Check>);

/// Checks of which at least one failed. It reads as the first of those.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Refusal(Checks);

impl Checks {
    /// Gives `None` on a failure, for checks that later ones depend on.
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

    /// For a step that either gives what was `expected`, or says what it found instead.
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

    pub fn append(&mut self, others: &Self) {
        self.0.extend_from_slice(&others.0);
    }

    pub fn iter(&self) -> impl Iterator<Item = &Check> {
        self.0.iter()
    }

    pub fn failure(&self) -> Option<&Check> {
        self.iter().find(|check| check.outcome == Outcome::Failed)
    }

    pub fn passed(self) -> Result<Self, Refusal> {
        if self.failure().is_some() { Err(Refusal(self)) } else { Ok(self) }
    }
}

impl Refusal {
    pub fn checks(&self) -> &Checks {
        &self.0
    }

    pub fn cause(&self) -> &Check {
        self.0.failure().expect("a refusal has a failed check")
    }
}

/// The items with commas between them, or `none`.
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
