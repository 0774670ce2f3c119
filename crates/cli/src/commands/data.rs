use std::path::PathBuf;

use cloister_graph::Target;
use cloister_media::data::Options;
use cloister_owner::local::SealOptions;
use cloister_owner::{Error, data};
use cloister_vault::Cipher;

use crate::arguments::{KeyArgs, LayoutArgs};
use crate::console::{self, Console};

#[derive(clap::Subcommand)]
pub enum Args {
    /// Encrypt a data set into a sealed file
    Seal(Seal),
}

#[derive(clap::Args)]
pub struct Seal {
    /// An IDX, .npy, .npz or CSV file, which may be gzipped, or a folder with one subfolder of
    /// photos for each class
    source: PathBuf,
    /// The file with the targets, for an IDX or .npy source
    #[arg(value_name = "LABELS")]
    targets: Option<PathBuf>,
    /// Where to write [default: the source's path, ending in .sealed or .SPLIT.sealed]
    #[arg(long, short, value_name = "FILE")]
    output: Option<PathBuf>,
    #[command(flatten)]
    key: KeyArgs,
    /// aegis-128l or aes-256-gcm
    #[arg(long, default_value = Cipher::default().name())]
    cipher: Cipher,
    /// A file with the class names, in the order of their numbers
    #[arg(long, value_name = "FILE")]
    labels: Option<PathBuf>,
    /// Treat the targets as quantities rather than classes, even if they are whole numbers
    #[arg(long)]
    regression: bool,
    /// Multiply each value by this [default: 1/255 for uint8, and otherwise 1]
    #[arg(long, value_name = "FACTOR", value_parser = factor)]
    scale: Option<f64>,
    /// In an .npz archive, use the arrays x_NAME and y_NAME [default: x and y, or else train]
    #[arg(long, value_name = "NAME")]
    split: Option<String>,
    /// The table's target column, by name or by number from 1 [default: label, class, target, y, or
    /// the last column]
    #[arg(long, value_name = "COLUMN")]
    target: Vec<String>,
    /// Leave out this column of the table
    #[arg(long, value_name = "COLUMN")]
    drop: Vec<String>,
    /// Use this column though it looks like an identifier, dates or free text
    #[arg(long, value_name = "COLUMN")]
    keep: Vec<String>,
    /// Read this column as categories even if it has numbers, such as postcodes
    #[arg(long, value_name = "COLUMN")]
    categorical: Vec<String>,
    #[command(flatten)]
    layout: LayoutArgs,
    /// Resize photos to this size, such as 224 or 240x320
    #[arg(long, value_name = "HEIGHTxWIDTH", value_parser = size)]
    size: Option<[u32; 2]>,
    /// The photos' colour channels, 1 or 3 [default: 1 if all photos are grey]
    #[arg(long, value_name = "N")]
    channels: Option<usize>,
}

fn factor(text: &str) -> Result<f64, &'static str> {
    let (above, below) = text.split_once('/').unwrap_or((text, "1"));
    let [above, below] = [above, below].map(|part| part.trim().parse::<f64>().ok());
    above.zip(below).map(|(above, below)| above / below).ok_or("write a number, or one like 1/255")
}

fn size(text: &str) -> Result<[u32; 2], &'static str> {
    let (height, width) = text.split_once(['x', 'X', '×', ',']).unwrap_or((text, text));
    height
        .trim()
        .parse()
        .ok()
        .zip(width.trim().parse().ok())
        .map(Into::into)
        .ok_or("write one like 224 or 240x320")
}

impl Args {
    pub fn run(self, console: Console) -> Result<(), Error> {
        let Self::Seal(Seal {
            source,
            targets,
            output,
            key,
            cipher,
            labels,
            regression,
            scale,
            split,
            target,
            drop,
            keep,
            categorical,
            layout,
            size,
            channels,
        }) = self;
        let options = Options {
            targets,
            labels: Vec::new(),
            regression,
            scale,
            split,
            target,
            drop,
            keep,
            categorical,
            layout: layout.layout(),
            size,
            channels,
        };
        let to = SealOptions { output, key: key.key, cipher };
        let bar = console::bar("sealing {wide_bar} {pos}/{len} examples, {eta} left");
        let sealed = data::seal(&source, options, labels.as_deref(), &to, move |done, total| {
            console::advance(&bar, done, total)
        })?;
        console::note_key(&sealed.key_path, sealed.key_is_new);
        let (set, mut json) = (&sealed.set, sealed.describe());
        let targets = match set.target {
            Target::Class(1) => "in 1 class".into(),
            Target::Class(classes) => format!("in {classes} classes"),
            Target::Values(1) => "with 1 target value each".into(),
            Target::Values(values) => format!("with {values} target values each"),
            Target::NextToken => "to predict each next token".into(),
        };
        console::note(format_args!(
            "{} examples of {} {:?}, {targets}",
            set.count, set.dtype, set.shape
        ));
        sealed.notes().into_iter().for_each(console::note);
        if matches!(set.target, Target::Class(classes) if classes as u64 > set.count)
            && set.labels.is_empty()
        {
            console::note(
                "that is more classes than examples; if the target is a quantity, add --regression",
            );
        }
        json["digest"] = cloister_vault::digest(&sealed.path)?.to_string().into();
        console.result(&json, || sealed.path.display().to_string())
    }
}
