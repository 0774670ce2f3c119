//! Image preprocessing, as model hubs describe it.

mod hugging_face;
mod presets;

use std::path::Path;

use cloister_graph::{Filter, Port, Preprocess, Resize};
use serde::Deserialize;
use serde_json::Value;

use self::presets::PRESETS;
use crate::Error;
use crate::photo::ImageInput;

const MAX_BYTES: usize = 8 << 20;

/// Resolves `--preprocess`: reads the file at `source`, or else sizes the preset of that name for a
/// model with these `inputs`.
pub fn named(source: &Path, inputs: &[Port]) -> Result<Preprocess, Error> {
    let preset = PRESETS.iter().find(|(name, _)| source == Path::new(name) && !source.is_file());
    let Some((_, preset)) = preset else {
        if !source.exists() {
            let problem = format!("there is no such file or preset; the presets are {}", presets());
            return Err(Error::invalid(source, problem));
        }
        return read(source);
    };
    let mut sizes = inputs.iter().filter_map(|port| Some(ImageInput::of(port, None).ok()?.size));
    let problem = match sizes.next() {
        Some(size) if sizes.all(|other| other == size) => {
            let steps = preset(size);
            steps.validate().map_err(|problem| Error::invalid(source, problem))?;
            return Ok(steps);
        }
        Some(_) => "the model's inputs are images of several sizes",
        None => "none of the model's inputs is clearly an image",
    };
    Err(Error::invalid(source, format!("{problem}; give the steps as a file, or send arrays")))
}

/// The presets' names, for a message.
pub fn presets() -> String {
    PRESETS.map(|(name, _)| name).join(", ")
}

/// Reads Hugging Face's `preprocessor_config.json`, timm's `config.json`, or Cloister's own form.
pub fn read(path: &Path) -> Result<Preprocess, Error> {
    let text = cloister_text::read_text(path, MAX_BYTES, "a preprocessing file")?;
    parse(&text).map_err(|problem| Error::invalid(path, problem))
}

fn parse(text: &str) -> Result<Preprocess, String> {
    let json: Value =
        serde_json::from_str(text).map_err(|e| format!("it is not valid JSON: {e}"))?;
    let has = |keys: &[&str]| keys.iter().any(|key| json.get(key).is_some());
    let steps = if has(&["resize", "filter"]) {
        fields::<Preprocess>(&json)?
    } else if has(&["pretrained_cfg", "input_size"]) {
        fields::<Timm>(json.get("pretrained_cfg").unwrap_or(&json))?.steps()?
    } else if has(&["size", "image_mean", "do_resize"]) {
        hugging_face::steps(&json)?
    } else {
        return Err("it describes no image preprocessing; give Hugging Face's \
                    preprocessor_config.json or timm's config.json"
            .into());
    };
    steps.validate().map(|()| steps)
}

/// Deserializes `json`, with the path of the offending field in an error.
fn fields<'a, T: Deserialize<'a>>(json: &'a Value) -> Result<T, String> {
    serde_path_to_error::deserialize(json).map_err(|error| error.to_string())
}

/// Returns a resize and a crop to `size` that keeps `fraction` of each edge.
fn resize_and_crop(size: [u32; 2], fraction: f64) -> (Resize, Option<[u32; 2]>) {
    let [height, width] = size.map(|edge| (f64::from(edge) / fraction) as u32);
    let resize =
        if height == width { Resize::ShortestEdge(width) } else { Resize::Exact([height, width]) };
    (resize, Some(size))
}

#[derive(Deserialize)]
struct Timm {
    input_size: [u32; 3],
    interpolation: Option<Filter>,
    crop_pct: Option<f64>,
    crop_mode: Option<String>,
    mean: Vec<f64>,
    std: Vec<f64>,
}

impl Timm {
    fn steps(self) -> Result<Preprocess, String> {
        let size = [self.input_size[1], self.input_size[2]];
        let geometry = match (
            resize_and_crop(size, self.crop_pct.unwrap_or(0.875)),
            self.crop_mode.as_deref(),
        ) {
            ((Resize::ShortestEdge(edge), crop), Some("squash")) => {
                (Resize::Exact([edge; 2]), crop)
            }
            (resize_and_crop, None | Some("center" | "squash")) => resize_and_crop,
            (_, Some(mode)) => return Err(format!("crop_mode {mode:?} is not supported")),
        };
        let plain = Preprocess::new(geometry, self.interpolation.unwrap_or(Filter::Bicubic));
        Ok(Preprocess { even_margins: true, mean: self.mean, std: self.std, ..plain })
    }
}
