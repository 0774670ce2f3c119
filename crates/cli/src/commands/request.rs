//! The files or texts that go into an inference, and how its answer is shown.

use std::fmt::Write;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use cloister_client::Service;
use cloister_client::boxes::{Detection, Thresholds};
use cloister_client::classes::{Class, top_five};
use cloister_client::inputs::Inputs;
use cloister_client::rows::{Rows, is_table};
use cloister_client::tail::views;
use cloister_client::text::{GenerationOptions, Prompt, TextOutputs};
use cloister_graph::{Attachment, Port, Scalar, TableRecipe, Tensor, View};
use cloister_media::drawing::{self, BoundingBox};
use cloister_media::photo::{Photo, PhotoRegion};
use cloister_owner::{Error, local};
use cloister_protocol::inference::{ModelMetadata, TensorEntry};
use cloister_vault::file::Output;
use serde::Serialize;

use super::profile::Profile;
use super::prompt::{self, GenerationArgs};
use super::receipt::ReceiptArgs;
use super::{rows, texts};
use crate::arguments::LayoutArgs;
use crate::console::Console;

const SHOWN_VALUES: usize = 8;

#[derive(clap::Args)]
pub struct RequestArgs {
    /// A .npy, .npz, CSV, NIfTI, JPEG or PNG file. Without NAME=, it goes to the model's next input
    #[arg(long = "input", short, value_name = "[NAME=]FILE", num_args = 1..)]
    pub inputs: Vec<PathBuf>,
    /// For a language model: a message, whose answer is printed as it comes
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    #[arg(conflicts_with_all = ["inputs", "texts", "output", "draw"])]
    prompt: Option<String>,
    /// Continue --prompt as it is, with no chat template. Special tokens in it count as such
    #[arg(long, requires = "prompt", conflicts_with = "system")]
    raw: bool,
    /// For an encoder: texts to embed, to classify, to find entities in or to rank
    #[arg(long = "text", value_name = "TEXT", num_args = 1..)]
    #[arg(conflicts_with_all = ["inputs", "draw"])]
    pub texts: Vec<String>,
    /// For a cross-encoder: the text that each --text is ranked against, or paired with
    #[arg(long, value_name = "TEXT", requires = "texts", allow_hyphen_values = true)]
    pub query: Option<String>,
    /// Save all outputs as a NumPy archive, or a table's answers as a .csv file
    #[arg(long, short, value_name = "FILE")]
    output: Option<PathBuf>,
    /// For a detector: save the photo with its boxes
    #[arg(long, value_name = "FILE.png")]
    draw: Option<PathBuf>,
    /// For a detector: keep only boxes whose probability is above this
    #[arg(long, value_name = "FRACTION", default_value_t = Thresholds::DEFAULT.probability)]
    threshold: f64,
    /// For a detector: the most that two boxes of a class may overlap, as intersection over union
    #[arg(long, value_name = "FRACTION", default_value_t = Thresholds::DEFAULT.overlap)]
    overlap: f64,
    #[command(flatten)]
    layout: LayoutArgs,
    /// Each command declares this flag itself, since `dev` also uses it for sealing.
    #[arg(skip)]
    pub preprocess_args: PreprocessArgs,
    /// Only `infer` has these flags.
    #[arg(skip)]
    pub receipt_args: ReceiptArgs,
    #[command(flatten)]
    pub generation: GenerationArgs,
}

#[derive(clap::Args, Default)]
pub struct PreprocessArgs {
    /// How to prepare a photo, in place of the model's own steps: a preset (imagenet, inception,
    /// caffe, clip, unit, raw, yolo), Hugging Face's preprocessor_config.json or timm's config.json
    #[arg(long, value_name = "PRESET|FILE")]
    pub preprocess: Option<PathBuf>,
}

pub struct Loaded {
    pub tensors: Vec<Tensor>,
    photo: Option<(PathBuf, PhotoRegion)>,
}

enum Sent {
    Rows(Box<Rows>),
    Tensors(Loaded),
}

#[derive(Serialize)]
struct Answer<'a> {
    model: &'a str,
    #[serde(skip_serializing_if = "Option::is_none")]
    top: Option<Vec<Vec<Class>>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    boxes: Option<Vec<Vec<Detection>>>,
    outputs: Vec<OutputEntry<'a>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    profile: Option<Profile>,
}

/// An output in JSON. One that holds text has Triton's type for strings.
#[derive(Serialize)]
#[serde(untagged)]
pub enum OutputEntry<'a> {
    Numbers(TensorEntry<'a>),
    Texts { name: &'a str, datatype: &'static str, shape: &'a [usize], data: Vec<&'a str> },
}

impl<'a> OutputEntry<'a> {
    pub fn new((name, view): (&'a str, View<'a>), table: &'a TableRecipe, has_data: bool) -> Self {
        match has_data {
            _ if table.is_text(name) => Self::Texts {
                name,
                datatype: "BYTES",
                shape: view.shape,
                data: table.texts(view).collect(),
            },
            true => Self::Numbers(TensorEntry::with_data(name, view)),
            false => Self::Numbers(TensorEntry::without_data(name, view)),
        }
    }
}

pub fn is_csv(path: &Path) -> bool {
    path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("csv"))
}

/// Both an input's name and a path may have `=` in them, so the names that exist decide.
pub fn split<'a>(argument: &'a Path, ports: &[Port]) -> (Option<&'a str>, &'a Path) {
    let Some(text) = argument.to_str().filter(|_| !argument.exists()) else {
        return (None, argument);
    };
    let mut splits =
        text.match_indices('=').map(|(at, _)| (&text[..at], Path::new(&text[at + 1..])));
    let known = splits.clone().find(|(name, _)| ports.iter().any(|port| port.name == *name));
    let named = known.or_else(|| splits.find(|(_, path)| path.exists()));
    named.map_or((None, argument), |(name, path)| (Some(name), path))
}

impl PreprocessArgs {
    /// Reads the files of `--input`.
    pub fn gather<'a>(
        &self,
        arguments: &[PathBuf],
        ports: &'a [Port],
        model: &'a ModelMetadata,
    ) -> Result<Inputs<'a>, Error> {
        let mut files: Vec<_> = arguments.iter().map(|argument| split(argument, ports)).collect();
        files.sort_by_key(|(name, _)| name.is_none());
        let mut inputs = Inputs::of(ports, &model.parameters);
        self.preprocess.iter().try_for_each(|source| inputs.preprocess(source))?;
        files.into_iter().try_for_each(|(name, path)| inputs.add_file(name, path))?;
        Ok(inputs)
    }
}

/// `model`, or else the service's only one.
pub fn choose_model(service: &Service, model: Option<&str>) -> Result<String, Error> {
    match (model, &service.model_names()[..]) {
        (Some(model), _) => Ok(model.into()),
        (None, [only]) => Ok(only.clone()),
        (_, names) => Err(Error::input(format!("choose one of the models {names:?} with --model"))),
    }
}

impl RequestArgs {
    /// Whether there is nothing to send.
    pub fn is_empty(&self) -> bool {
        self.inputs.is_empty() && self.prompt.is_none() && self.texts.is_empty()
    }

    /// The prompt with its settings, if there is one.
    pub fn prompt(&self) -> Result<Option<(Prompt, GenerationOptions)>, Error> {
        let prompt = match &self.prompt {
            None if self.generation == GenerationArgs::default() => return Ok(None),
            None => return Err(Error::input("the settings for a language model need a --prompt")),
            Some(text) if self.raw => Prompt::Raw(text.clone()),
            Some(text) => {
                let mut chat = self.generation.new_chat();
                chat.push("user", text);
                Prompt::Chat(chat)
            }
        };
        Ok(Some((prompt, self.generation.options()?)))
    }

    /// The encoded rows, if the input is a table.
    pub fn rows(&self, ports: &[Port], model: &ModelMetadata) -> Result<Option<Rows>, Error> {
        let (layout, model) = (self.layout.layout(), &model.parameters);
        let table = match &self.inputs[..] {
            [only] if self.draw.is_none() => Some(split(only, ports).1),
            _ => None,
        };
        let Some(path) = table.filter(|path| is_table(path, ports, model)) else {
            let misplaced = "--header, --no-header, --skip-line and --decimal are only for tables";
            return if layout.is_empty() { Ok(None) } else { Err(Error::input(misplaced)) };
        };
        self.protect(path)?;
        match &self.output {
            Some(output) if is_csv(output) => Output::Answers.check(output)?,
            _ => self.check_output()?,
        }
        Ok(Some(Rows::read(path, &layout, ports, model)?))
    }

    pub fn answer_rows(
        &self,
        model: &ModelMetadata,
        (rows, outputs): (&Rows, &[(String, Tensor)]),
        console: Console,
    ) -> Result<(), Error> {
        rows::show(model, (rows, &views(outputs)), self.output.as_deref(), console)
    }

    pub fn check_output(&self) -> Result<(), Error> {
        if self.output.as_deref().is_some_and(is_csv) {
            return Err(Error::input(
                "only a table's answers are written as CSV; name an .npz file",
            ));
        }
        Ok(self.output.iter().try_for_each(|path| Output::Arrays.check(path))?)
    }

    pub fn answer_texts(
        &self,
        model: &str,
        results: &TextOutputs,
        console: Console,
    ) -> Result<(), Error> {
        texts::show(model, (&self.texts, results), self.output.as_deref(), console)
    }

    pub fn load(&self, ports: &[Port], model: &ModelMetadata) -> Result<Loaded, Error> {
        if let ([], [port, ..]) = (&self.inputs[..], ports) {
            let other = match &model.parameters {
                own if own.language.is_some() => "a message with --prompt TEXT, or ",
                own if own.files.iter().any(|name| name == Attachment::TOKENIZER) => {
                    "texts with --text TEXT, or "
                }
                own if !own.table.is_empty() => "a CSV file of rows, or ",
                _ => "",
            };
            return Err(Error::input(format!(
                "input {:?} is missing; give {other}a file of {port} with --input FILE",
                port.name
            )));
        }
        if model.parameters.gives_boxes() || self.draw.is_some() {
            self.thresholds().check(model)?;
        }
        self.inputs.iter().try_for_each(|argument| self.protect(split(argument, ports).1))?;
        self.check_output()?;
        let mut inputs = self.preprocess_args.gather(&self.inputs, ports, model)?;
        let tensors = inputs.finish()?;
        if let Some(path) = &self.draw {
            drawing::format(path)?;
            Output::Image.check(path)?;
            inputs.photo.as_ref().ok_or_else(|| Error::input("--draw needs a photo as --input"))?;
        }
        Ok(Loaded { tensors, photo: inputs.photo })
    }

    fn thresholds(&self) -> Thresholds {
        Thresholds { probability: self.threshold, overlap: self.overlap }
    }

    /// Refuses an output that would overwrite `source`.
    pub fn protect(&self, source: &Path) -> Result<(), Error> {
        self.output
            .iter()
            .chain(&self.draw)
            .chain(self.receipt_args.paths())
            .try_for_each(|output| local::check_distinct(output, source))
    }

    /// Calls `model`, or the service's only one, and shows its answer.
    pub async fn send(
        &self,
        service: &Service,
        model: Option<&str>,
        console: Console,
    ) -> Result<(), Error> {
        let model = &choose_model(service, model)?;
        let (receipts, wanted) = (&self.receipt_args, self.receipt_args.paths().next().is_some());
        receipts.check(self.output.iter().chain(&self.draw))?;
        if let Some((prompt, options)) = &self.prompt()? {
            let send = |it| prompt::send((it, model), (prompt, options), console);
            return receipts.save(&service.call(wanted, send).await?.1, false);
        } else if !self.texts.is_empty() {
            self.check_output()?;
            let send = |service: Arc<Service>| async move {
                let encoder = service.text_model(model).await?;
                let results = service.infer_texts(&encoder, &self.texts, self.query.as_deref());
                Ok::<_, Error>((results.await?, encoder))
            };
            let ((results, encoder), record) = service.call(wanted, send).await?;
            receipts.save(&record, false)?;
            let console = console.answered_by(&encoder.name, record.version());
            return self.answer_texts(&encoder.name, &results, console);
        }
        let send = |service: Arc<Service>| async move {
            let metadata = service.metadata(model).await?;
            let ports = metadata.ports();
            if let Some(rows) = self.rows(&ports, &metadata)? {
                let outputs = service.infer_rows(&metadata, &rows).await?;
                return Ok((metadata, Sent::Rows(rows.into()), outputs));
            }
            let loaded = self.load(&ports, &metadata)?;
            let outputs = service.infer_with_tail(&metadata, &loaded.tensors).await?;
            Ok::<_, Error>((metadata, Sent::Tensors(loaded), outputs))
        };
        let ((metadata, sent, outputs), record) = service.call(wanted, send).await?;
        let is_raw = !metadata.parameters.files.iter().any(|name| name == Attachment::TAIL)
            && !outputs.iter().any(|(name, _)| metadata.parameters.table.is_text(name));
        receipts.save(&record, is_raw && !self.output.as_deref().is_some_and(is_csv))?;
        let console = console.answered_by(&metadata.name, record.version());
        match sent {
            Sent::Rows(rows) => self.answer_rows(&metadata, (&rows, &outputs), console),
            Sent::Tensors(it) => self.answer(&metadata, &it, (&views(&outputs), None), console),
        }
    }

    pub fn answer(
        &self,
        model: &ModelMetadata,
        loaded: &Loaded,
        (outputs, profile): (&[(&str, View)], Option<Profile>),
        console: Console,
    ) -> Result<(), Error> {
        if let Some(path) = &self.output {
            cloister_media::arrays::write_with_texts(path, outputs, &model.parameters.table)?;
        }
        let (parameters, region) = (&model.parameters, loaded.photo.as_ref().map(|photo| photo.1));
        let find = || self.thresholds().find(model, (&loaded.tensors, outputs), region);
        let boxes = parameters.gives_boxes().then(find).transpose()?;
        if let (Some(path), Some((photo, _)), Some(boxes)) = (&self.draw, &loaded.photo, &boxes) {
            drawing::draw(Photo::read(photo)?, boxes.iter().flatten().rev().map(mark), path)?;
        }
        let is_classifier = !parameters.labels.is_empty() || outputs.len() == 1;
        let has_data = self.output.is_none() && boxes.is_none();
        let answer = Answer {
            model: &model.name,
            top: top_five(outputs, parameters).filter(|_| is_classifier && boxes.is_none()),
            boxes,
            outputs: outputs
                .iter()
                .map(|&it| OutputEntry::new(it, &parameters.table, has_data))
                .collect(),
            profile,
        };
        let table = answer.profile.as_ref().map(Profile::table).unwrap_or_default();
        let text = || match (&answer.top, &answer.boxes) {
            (Some(top), _) => {
                top.iter().map(|classes| ranking(classes)).collect::<Vec<_>>().join("\n")
            }
            (_, Some(boxes)) => {
                boxes.iter().map(|found| listing(found)).collect::<Vec<_>>().join("\n")
            }
            _ => outputs
                .iter()
                .map(|&(name, view)| match parameters.table.is_text(name) {
                    true => {
                        let texts = Vec::from_iter(parameters.table.texts(view).take(SHOWN_VALUES));
                        format!("{name}: text {:?} = {texts:?}\n", view.shape)
                    }
                    false => summary(name, view),
                })
                .collect(),
        };
        console.result(&answer, || text() + &table)
    }
}

fn mark(found: &Detection) -> BoundingBox {
    let caption = format!("{} {:.0}%", found.label, 100.0 * found.probability);
    BoundingBox {
        edges: [found.left, found.top, found.right, found.bottom],
        class: found.index,
        caption,
    }
}

fn listing(boxes: &[Detection]) -> String {
    let line = |Detection { label, probability, left, top, right, bottom, .. }: &Detection| {
        format!(
            "{:5.1}%  {label}  ({left:.0}, {top:.0}) to ({right:.0}, {bottom:.0})\n",
            100.0 * probability
        )
    };
    if boxes.is_empty() {
        "no box is above the threshold\n".into()
    } else {
        boxes.iter().map(line).collect()
    }
}

pub fn ranking(classes: &[Class]) -> String {
    let line = |Class { label, score, probability, .. }: &Class| match probability {
        Some(probability) => format!("{:5.1}%  {label}\n", 100.0 * probability),
        None => format!("score {score:9.4}  {label}\n"),
    };
    classes.iter().map(line).collect()
}

pub fn summary(name: &str, view: View) -> String {
    let mut line = format!("{name}: {} {:?} =", view.dtype, view.shape);
    for value in view.values().take(SHOWN_VALUES) {
        let _ = match value {
            Scalar::Float(value) => write!(line, " {:?}", value as f32),
            Scalar::Int(value) => write!(line, " {value}"),
        };
    }
    line + if view.len() > SHOWN_VALUES { " …\n" } else { "\n" }
}
