//! Image preprocessing, as model hubs describe it.

use std::path::Path;

use cloister_graph::{Filter, Preprocess, Resize};
use serde::Deserialize;
use serde_json::Value;

use crate::Error;
use crate::photo::Frame;

const MAX_BYTES: usize = 8 << 20;

/// Reads Hugging Face's `preprocessor_config.json`, timm's `config.json`, or Cloister's own form.
pub fn read(path: &Path) -> Result<Preprocess, Error> {
    let text = cloister_vault::read_text(path, MAX_BYTES, "a preprocessing file")?;
    parse(&text).map_err(|problem| Error::invalid(path, problem))
}

fn parse(text: &str) -> Result<Preprocess, String> {
    let json: Value =
        serde_json::from_str(text).map_err(|e| format!("it is not valid JSON: {e}"))?;
    let has = |keys: &[&str]| keys.iter().any(|key| json.get(key).is_some());
    let unreadable = |error: serde_json::Error| error.to_string();
    let steps = if has(&["resize", "filter"]) {
        Preprocess::deserialize(&json).map_err(unreadable)?
    } else if has(&["pretrained_cfg", "input_size"]) {
        Timm::deserialize(json.get("pretrained_cfg").unwrap_or(&json))
            .map_err(unreadable)?
            .steps()?
    } else if has(&["size", "image_mean", "do_resize"]) {
        HuggingFace::deserialize(&json).map_err(unreadable)?.steps()?
    } else {
        return Err("it describes no image preprocessing; give Hugging Face's \
                    preprocessor_config.json or timm's config.json"
            .into());
    };
    steps.validate().map(|()| steps)
}

/// What most image classifiers were trained with, for a model that does not say. Channels come
/// last in TensorFlow, whose models take pixels from -1 to 1.
pub fn assumed(Frame { size, channels, channels_last }: Frame) -> Preprocess {
    let (mean, std) = match channels {
        3 if channels_last => (vec![0.5], vec![0.5]),
        3 => (vec![0.485, 0.456, 0.406], vec![0.229, 0.224, 0.225]),
        _ => (vec![0.0], vec![1.0]),
    };
    let (resize, crop) = match size {
        Some(size) if channels == 3 => zoomed(size, 0.875),
        Some(size) => (Resize::Exact(size), None),
        None => zoomed([224, 224], 0.875),
    };
    Preprocess { resize, filter: Filter::Bilinear, crop, scale: 1.0 / 255.0, mean, std }
}

/// A resize after which a crop of `size` keeps `share` of each edge.
fn zoomed(size: [u32; 2], share: f64) -> (Resize, Option<[u32; 2]>) {
    let [height, width] = size.map(|edge| (f64::from(edge) / share) as u32);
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
        let (resize, crop) =
            match (zoomed(size, self.crop_pct.unwrap_or(0.875)), self.crop_mode.as_deref()) {
                ((Resize::ShortestEdge(edge), crop), Some("squash")) => {
                    (Resize::Exact([edge; 2]), crop)
                }
                (zoomed, None | Some("center" | "squash")) => zoomed,
                (_, Some(mode)) => return Err(format!("crop_mode {mode:?} is not supported")),
            };
        let filter = self.interpolation.unwrap_or(Filter::Bilinear);
        Ok(Preprocess { resize, filter, crop, scale: 1.0 / 255.0, mean: self.mean, std: self.std })
    }
}

#[derive(Deserialize)]
struct HuggingFace {
    do_resize: Option<bool>,
    size: Option<Size>,
    max_size: Option<u32>,
    crop_pct: Option<f64>,
    resample: Option<u8>,
    do_center_crop: Option<bool>,
    crop_size: Option<Size>,
    do_rescale: Option<bool>,
    rescale_factor: Option<f64>,
    do_normalize: Option<bool>,
    image_mean: Option<Channels>,
    image_std: Option<Channels>,
    do_flip_channel_order: Option<bool>,
}

#[derive(Clone, Copy, Deserialize)]
#[serde(untagged, expecting = "a size: a number, a height and a width, or a shortest_edge")]
enum Size {
    Edge(u32),
    Pair([u32; 2]),
    Sides { height: u32, width: u32 },
    Shortest { shortest_edge: u32 },
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "a number, or one for each channel")]
enum Channels {
    All(f64),
    Each(Vec<f64>),
}

impl Size {
    fn sides(self) -> [u32; 2] {
        match self {
            Self::Edge(edge) | Self::Shortest { shortest_edge: edge } => [edge; 2],
            Self::Pair([height, width]) | Self::Sides { height, width } => [height, width],
        }
    }
}

impl HuggingFace {
    fn steps(self) -> Result<Preprocess, String> {
        if self.do_flip_channel_order == Some(true) {
            return Err("do_flip_channel_order is not supported; send tensors instead".into());
        }
        let crop = self.crop_size.filter(|_| self.do_center_crop != Some(false)).map(Size::sides);
        let (resize, crop) =
            match (self.size.filter(|_| self.do_resize != Some(false)), self.crop_pct) {
                (None, _) => (Resize::None, crop),
                // ConvNeXt's processor, which the ResNets use too, crops only below 384 pixels.
                (Some(size), Some(share)) if size.sides()[0] < 384 => zoomed(size.sides(), share),
                (Some(Size::Shortest { shortest_edge }), None) => {
                    (Resize::ShortestEdge(shortest_edge), crop)
                }
                (Some(Size::Edge(edge)), None) if crop.is_some() || self.max_size.is_some() => {
                    (Resize::ShortestEdge(edge), crop)
                }
                (Some(size), _) => (Resize::Exact(size.sides()), crop),
            };
        let filter = match self.resample.unwrap_or(2) {
            0 => Filter::Nearest,
            1 => Filter::Lanczos,
            2 => Filter::Bilinear,
            3 => Filter::Bicubic,
            other => return Err(format!("resample {other} is not supported; use 0 to 3")),
        };
        let channels = |given, neutral| match given {
            _ if self.do_normalize == Some(false) => vec![neutral],
            Some(Channels::Each(values)) => values,
            Some(Channels::All(value)) => vec![value],
            None => vec![0.5],
        };
        let (mean, std) = (channels(self.image_mean, 0.0), channels(self.image_std, 1.0));
        let factor = self.rescale_factor.unwrap_or(1.0 / 255.0);
        let scale = if self.do_rescale == Some(false) { 1.0 } else { factor };
        Ok(Preprocess { resize, filter, crop, scale, mean, std })
    }
}
