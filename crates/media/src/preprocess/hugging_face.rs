//! `preprocessor_config.json`. What it means depends in part on the processor that it names.

use cloister_graph::{Filter, Preprocess, Resize};
use serde::Deserialize;
use serde_json::Value;

use super::{fields, resize_and_crop};

/// Keys that are read, or that change nothing for one RGB photo. Any other that is set is refused.
const KNOWN: &[&str] = &[
    "crop_pct",
    "crop_size",
    "device",
    "disable_grouping",
    "do_center_crop",
    "do_convert_annotations",
    "do_convert_rgb",
    "do_flip_channel_order",
    "do_flip_channels",
    "do_normalize",
    "do_reduce_labels",
    "do_rescale",
    "do_resize",
    "feature_extractor_type",
    "format",
    "ignore_index",
    "image_mean",
    "image_processor_type",
    "image_seq_length",
    "image_std",
    "max_size",
    "num_labels",
    "processor_class",
    "reduce_labels",
    "resample",
    "rescale_factor",
    "return_tensors",
    "size",
    "transformers_version",
];

/// Processors whose filter is bilinear where their file names none.
const BILINEAR: &[&str] =
    &["ConditionalDetr", "DeformableDetr", "Detr", "Segformer", "ViTFeature", "ViTImage"];
/// Processors with steps that their file does not show.
const OWN_STEPS: &[&str] = &["GLPN", "Levit", "Mask2Former", "MaskFormer", "Yolos"];
/// Processors that read a single number as a square, though they crop.
const SQUARE: &[&str] = &["Beit", "DeiT", "Flava"];

pub(super) fn steps(json: &Value) -> Result<Preprocess, String> {
    let kinds = ["image_processor_type", "feature_extractor_type"];
    let kind = kinds.iter().find_map(|key| json.get(key)?.as_str()).unwrap_or_default();
    let is_among = |families: &[&str]| families.iter().any(|family| kind.starts_with(family));
    let is_understood = |key: &str, value: &Value| match key {
        _ if matches!(value, Value::Null | Value::Bool(false)) || key.starts_with('_') => true,
        // These pad to the largest photo of a batch, and a batch has one.
        "do_pad" => kind.contains("Detr"),
        "data_format" => value == "channels_first",
        // This key matters only if the size is a single number.
        "default_to_square" => json["size"].is_object(),
        "ensure_multiple_of" | "size_divisibility" | "size_divisor" => value == 0 || value == 1,
        _ => KNOWN.contains(&key),
    };
    let mut settings = json.as_object().into_iter().flatten();
    let refused = settings.find(|(key, value)| !is_understood(key, value));
    if let Some(step) = refused.map(|(key, _)| &key[..]).or(is_among(OWN_STEPS).then_some(kind)) {
        return Err(format!(
            "{} is not supported; give the steps in the form of docs/models.md, or send tensors",
            step.escape_debug()
        ));
    }
    let config = fields::<Config>(json)?;
    if let Some(key) = config.missing(kind.is_empty() || is_among(BILINEAR)) {
        return Err(format!("it has no {key:?}, whose default depends on the processor; add it"));
    }
    config.steps(is_among(SQUARE))
}

#[derive(Deserialize)]
struct Config {
    do_resize: Option<bool>,
    size: Option<Size>,
    max_size: Option<u32>,
    crop_pct: Option<f64>,
    resample: Option<f64>,
    do_center_crop: Option<bool>,
    crop_size: Option<Size>,
    do_rescale: Option<bool>,
    rescale_factor: Option<f64>,
    do_normalize: Option<bool>,
    image_mean: Option<Channels>,
    image_std: Option<Channels>,
    do_flip_channel_order: Option<bool>,
    do_flip_channels: Option<bool>,
}

#[derive(Clone, Copy, Deserialize)]
#[serde(untagged, expecting = "expected a number, a height and a width, or a shortest_edge")]
enum Size {
    Edge(u32),
    Pair([u32; 2]),
    Sides { height: u32, width: u32 },
    Shortest { shortest_edge: u32, longest_edge: Option<u32> },
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a number, or one for each channel")]
enum Channels {
    All(f64),
    Each(Vec<f64>),
}

impl Size {
    fn sides(self) -> [u32; 2] {
        match self {
            Self::Edge(edge) | Self::Shortest { shortest_edge: edge, .. } => [edge; 2],
            Self::Pair([height, width]) | Self::Sides { height, width } => [height, width],
        }
    }
}

impl Config {
    fn is_bgr(&self) -> bool {
        self.do_flip_channel_order.or(self.do_flip_channels) == Some(true)
    }

    /// MobileViT's processor, which flips, has no normalisation.
    fn normalizes(&self) -> bool {
        self.do_normalize.unwrap_or(!self.is_bgr())
    }

    /// Returns a key that an enabled step needs, but the config lacks.
    fn missing(&self, is_bilinear: bool) -> Option<&'static str> {
        let resizes = self.do_resize != Some(false);
        let crops = self.do_center_crop == Some(true) && self.crop_pct.is_none();
        let lacks = [
            ("size", resizes && self.size.is_none()),
            ("resample", resizes && !is_bilinear && self.resample.is_none()),
            ("crop_size", crops && self.crop_size.is_none()),
            ("image_mean", self.normalizes() && self.image_mean.is_none()),
            ("image_std", self.normalizes() && self.image_std.is_none()),
        ];
        lacks.into_iter().find_map(|(key, is_missing)| is_missing.then_some(key))
    }

    fn geometry(&self, is_square: bool) -> (Resize, Option<[u32; 2]>) {
        let crop = self.crop_size.filter(|_| self.do_center_crop != Some(false)).map(Size::sides);
        let proportional = |edge, longest: Option<u32>| match longest.or(self.max_size) {
            Some(longest) => (Resize::Bounded([edge, longest]), crop),
            None => (Resize::ShortestEdge(edge), crop),
        };
        match (self.size.filter(|_| self.do_resize != Some(false)), self.crop_pct) {
            (None, _) => (Resize::None, crop),
            // ConvNeXt's processor, which the ResNets use too, crops only below 384 pixels.
            (Some(size), Some(fraction)) if size.sides()[0] < 384 => {
                resize_and_crop(size.sides(), fraction)
            }
            (Some(Size::Shortest { shortest_edge, longest_edge }), None) => {
                proportional(shortest_edge, longest_edge)
            }
            (Some(Size::Edge(edge)), None)
                if !is_square && (crop.is_some() || self.max_size.is_some()) =>
            {
                proportional(edge, None)
            }
            (Some(size), _) => (Resize::Exact(size.sides()), crop),
        }
    }

    fn steps(self, is_square: bool) -> Result<Preprocess, String> {
        let filter = match self.resample.unwrap_or(2.0) {
            0.0 => Filter::Nearest,
            1.0 => Filter::Lanczos,
            2.0 => Filter::Bilinear,
            3.0 => Filter::Bicubic,
            other => return Err(format!("resample {other} is not supported; use 0 to 3")),
        };
        let plain = Preprocess::new(self.geometry(is_square), filter);
        let (bgr, normalizes) = (self.is_bgr(), self.normalizes());
        let channels = |given: Option<Channels>, neutral| match given.filter(|_| normalizes) {
            Some(Channels::Each(values)) => values,
            Some(Channels::All(value)) => vec![value],
            None => vec![neutral],
        };
        let (mean, std) = (channels(self.image_mean, 0.0), channels(self.image_std, 1.0));
        let factor = self.rescale_factor.unwrap_or(plain.scale);
        let scale = if self.do_rescale == Some(false) { 1.0 } else { factor };
        Ok(Preprocess { bgr, scale, mean, std, ..plain })
    }
}
