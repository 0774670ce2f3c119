//! The files that go into an inference, and how its answer is shown.

use std::fmt::Write;
use std::path::{Path, PathBuf};

use cloister_client::classes::{Class, top_five};
use cloister_client::inputs::Inputs;
use cloister_client::{Error, Service, local};
use cloister_graph::{Port, Preprocess, Scalar, Tensor, View};
use cloister_serve::protocol::TensorEntry;
use serde::Serialize;

use crate::console::{self, Console};

const SHOWN_VALUES: usize = 8;

#[derive(clap::Args)]
pub struct Request {
    /// A .npy, .npz, JPEG or PNG file; without NAME, for the model's next input
    #[arg(long = "input", short, value_name = "[NAME=]FILE", num_args = 1..)]
    pub inputs: Vec<PathBuf>,
    /// Save all outputs as a NumPy archive
    #[arg(long, short, value_name = "FILE.npz")]
    output: Option<PathBuf>,
}

pub struct Loaded {
    pub tensors: Vec<Tensor>,
    has_photo: bool,
}

#[derive(Serialize)]
struct Answer<'a> {
    model: &'a str,
    #[serde(skip_serializing_if = "Option::is_none")]
    top: Option<Vec<Vec<Class>>>,
    outputs: Vec<TensorEntry<'a>>,
}

/// Both an input's name and a path may have `=` in them, so the names that exist decide.
fn split<'a>(argument: &'a Path, ports: &[Port]) -> (Option<&'a str>, &'a Path) {
    let Some(text) = argument.to_str().filter(|_| !argument.exists()) else {
        return (None, argument);
    };
    let mut splits =
        text.match_indices('=').map(|(at, _)| (&text[..at], Path::new(&text[at + 1..])));
    let known = splits.clone().find(|(name, _)| ports.iter().any(|port| port.name == *name));
    let named = known.or_else(|| splits.find(|(_, path)| path.exists()));
    named.map_or((None, argument), |(name, path)| (Some(name), path))
}

impl Request {
    pub fn load(&self, ports: &[Port], preprocess: Option<&Preprocess>) -> Result<Loaded, Error> {
        let mut files: Vec<_> = self.inputs.iter().map(|argument| split(argument, ports)).collect();
        files.sort_by_key(|(name, _)| name.is_none());
        let mut inputs = Inputs::new(ports, preprocess);
        for (name, path) in files {
            self.protect(path)?;
            inputs.add_file(name, path)?;
        }
        let tensors = inputs.finish()?;
        inputs.warnings.iter().for_each(console::warn);
        Ok(Loaded { tensors, has_photo: inputs.has_photo })
    }

    pub fn protect(&self, source: &Path) -> Result<(), Error> {
        self.output.iter().try_for_each(|output| local::check_distinct(output, source))
    }

    /// Calls `model`, or the service's only one, and shows its answer.
    pub async fn send(
        &self,
        service: &mut Service,
        model: Option<&str>,
        console: Console,
    ) -> Result<(), Error> {
        let names = service.model_names();
        let model = match (model, &names[..]) {
            (Some(model), _) => model,
            (None, [only]) => only,
            _ => {
                return Err(Error::input(format!(
                    "choose one of the models {names:?} with --model"
                )));
            }
        };
        let metadata = service.metadata(model).await?;
        let ports: Vec<Port> = metadata.inputs.iter().map(|input| input.port()).collect();
        let loaded = self.load(&ports, metadata.parameters.preprocess.as_ref())?;
        let outputs = service.infer(model, &ports, &loaded.tensors).await?;
        let outputs: Vec<_> =
            outputs.iter().map(|(name, tensor)| (&name[..], tensor.view())).collect();
        self.answer((model, &metadata.parameters.labels), &loaded, &outputs, console)
    }

    pub fn answer(
        &self,
        (model, labels): (&str, &[String]),
        loaded: &Loaded,
        outputs: &[(&str, View)],
        console: Console,
    ) -> Result<(), Error> {
        if let Some(path) = &self.output {
            cloister_formats::arrays::write(path, outputs)?;
        }
        let views: Vec<View> = outputs.iter().map(|(_, view)| *view).collect();
        let is_classifier = !labels.is_empty() || (loaded.has_photo && views.len() == 1);
        let entry =
            if self.output.is_some() { TensorEntry::without_data } else { TensorEntry::with_data };
        let answer = Answer {
            model,
            top: top_five(&views, labels).filter(|_| is_classifier),
            outputs: outputs.iter().map(|&(name, view)| entry(name, view)).collect(),
        };
        console.result(&answer, || match &answer.top {
            Some(top) => top.iter().map(|classes| ranking(classes)).collect::<Vec<_>>().join("\n"),
            None => outputs.iter().map(|&(name, view)| summary(name, view)).collect(),
        })
    }
}

fn ranking(classes: &[Class]) -> String {
    let line = |class: &Class| format!("{:5.1}%  {}\n", 100.0 * class.probability, class.label);
    classes.iter().map(line).collect()
}

fn summary(name: &str, view: View) -> String {
    let mut line = format!("{name}: {} {:?} =", view.dtype, view.shape);
    for value in view.values().take(SHOWN_VALUES) {
        let _ = match value {
            Scalar::Real(value) => write!(line, " {:?}", value as f32),
            Scalar::Whole(value) => write!(line, " {value}"),
        };
    }
    line + if view.len() > SHOWN_VALUES { " …\n" } else { "\n" }
}
