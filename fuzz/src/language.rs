//! The targets for language models: their weights, tokenizers, chat templates and requests.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;
use std::sync::{Arc, LazyLock};

use cloister_client::text::TextModel;
use cloister_engine::Isa;
use cloister_engine::testing::language::{AttentionShape, TinyLanguageModel};
use cloister_formats::{LanguageOptions, ModelSource, Quantize, Weights};
use cloister_generate::LocalGenerator;
use cloister_graph::{
    Attachment, BlockFormat, Bytes, DType, Dim, GenerationRequest, Language, Model, Port, Sampling,
    Vocabulary,
};
use cloister_media::data;
use cloister_media::text::{self, Chat, Prompt, TextProcessor};
use cloister_protocol::inference::ModelMetadata;
use cloister_protocol::inference::generation::{Record, decode_request};
use cloister_vault::Cipher;

use crate::{Scratch, key, run};

type Files = BTreeMap<String, Vec<u8>>;

/// The line between the files of a folder.
const SEPARATOR: &[u8] = b"\n====\n";
const TEXT: &str = " ab <s>ba\n\né 12 字 🦙";
const TOKENIZER: &str = r#"{"version": "1.0", "added_tokens": [{"id": 0, "content": "<s>",
    "single_word": false, "lstrip": false, "rstrip": false, "normalized": false, "special": true}],
    "pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": true},
    "decoder": {"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": true},
    "model": {"type": "BPE", "vocab": {"<s>": 0, "a": 1, "b": 2, "ab": 3}, "merges": ["a b"]}}"#;

/// Imports, seals, runs and unseals a GGUF file, which must come back as it was.
pub fn gguf(data: &[u8]) -> bool {
    let folder = Scratch::new();
    let is_accepted = import(&folder, &folder.with("m.gguf", data), None).is_some();
    assert!(!is_accepted || fs::read(folder.path("m.out")).is_ok_and(|back| back == data));
    is_accepted
}

/// Does the same with a folder, and quantizes it too. The bytes are `config.json`,
/// `generation_config.json`, the index and the one shard `a`, with a line `====` between them.
pub fn safetensors(data: &[u8]) -> bool {
    let folder = Scratch::new();
    let names = ["config.json", "generation_config.json", "model.safetensors.index.json", "a"];
    for (name, content) in split(data, &names) {
        folder.with(&name, &content);
    }
    folder.with(Attachment::TOKENIZER, TOKENIZER.as_bytes());
    let quantize = [None, Some(Quantize::Q4_K)][data.len() % 2];
    import(&Scratch::new(), &folder.path(""), quantize).is_some()
}

/// Loads and uses `tokenizer.json` and `tokenizer_config.json`, with a line `====` between them.
pub fn tokenizer(data: &[u8]) -> bool {
    let files = split(data, &[Attachment::TOKENIZER, "tokenizer_config.json"]);
    load(&files).is_some_and(|processor| processor.encode(&Prompt::Raw(TEXT.into())).is_ok())
}

/// Fills the bytes as a chat template.
pub fn template(data: &[u8]) -> bool {
    let mut chat = Chat::default();
    for role in ["system", "user", "assistant", "user"] {
        chat.push(role, TEXT);
    }
    load(&with_template(data))
        .is_some_and(|processor| processor.encode(&Prompt::Chat(chat)).is_ok())
}

/// Seals the bytes as a file of texts, for a language model and for a classifier.
pub fn chats(bytes: &[u8]) -> bool {
    static MODELS: LazyLock<[Arc<data::TextModel>; 2]> = LazyLock::new(|| {
        let files = with_template(
            b"{% for it in messages %}{{ it.content }}\
              {{ '<s>' if it.role == 'assistant' else 'a' }}{% endfor %}",
        );
        let port = |name: &str| Port {
            name: name.into(),
            dtype: DType::Int64,
            shape: vec![Dim::Fixed(1), Dim::Fixed(16)],
        };
        let inputs = vec![port("input_ids"), port("attention_mask")];
        let mut encoder = Model { inputs, outputs: vec![port("logits")], ..Model::default() };
        let attached = text::attachments(&files, &mut encoder, Default::default());
        let encoder = attached.ok().map(|attached| (encoder, Files::from_iter(attached)));
        [seal(&files), encoder].map(|sealed| {
            let (model, sealed) = sealed.expect("the files are valid");
            let [tokenizer, recipe] = TextModel::FILES.map(|name| &sealed[name][..]);
            let processor = TextProcessor::load(tokenizer, recipe).expect("it was just sealed");
            Arc::new(data::TextModel { model, processor, tokenizer: String::new() })
        })
    });
    let folder = Scratch::new();
    let (path, options) =
        (folder.with("x", bytes), data::Options { truncate: true, ..Default::default() });
    MODELS.iter().any(|model| {
        data::find_texts(&path, &options, model.clone()).is_ok_and(|found| {
            found.seal(&folder.path("d.sealed"), (&key(), Cipher::default()), || {}).is_ok()
        })
    })
}

/// Answers a request, whose JSON schema is compiled too. The bytes are its settings and its tokens,
/// with a line `====` between them. They are also read as a record and as a vocabulary.
pub fn generation(data: &[u8]) -> bool {
    static MODEL: LazyLock<Arc<cloister_engine::Model>> = LazyLock::new(|| {
        Arc::new(TinyLanguageModel::new(1, BlockFormat::Q4_0, AttentionShape::default()).seal().1)
    });
    let _ = (decode_request(data), Record::decode(data), Vocabulary::decode(data.into()));
    let parts = split(data, &["settings", "tokens"]);
    let len = (parts["settings"].len() as u32).to_le_bytes();
    let request = decode_request(&[&len[..], &parts["settings"], &parts["tokens"]].concat());
    request.ok().and_then(|request| answer(MODEL.clone(), request)).is_some()
}

/// Reads a request to the OpenAI API, and then a model's answer to it, with a line `====` between
/// them.
pub fn openai(data: &[u8]) -> bool {
    static MODEL: LazyLock<TextModel> = LazyLock::new(|| {
        let template = b"{{ messages | tojson }}<tool_call>{{ tools | tojson }}<think>";
        let (model, sealed) = seal(&with_template(template)).expect("the template is valid");
        let files = TextModel::FILES.map(|name| &sealed[name][..]);
        TextModel::load(ModelMetadata::of("m", 1, &model), files).expect("it was just sealed")
    });
    let parts = split(data, &["body", "answer"]);
    let answer = String::from_utf8_lossy(&parts["answer"]);
    cloister_client::proxy::accepts(&parts["body"], &answer, &MODEL)
}

/// Generates the first two tokens.
pub(crate) fn answer(model: Arc<cloister_engine::Model>, request: GenerationRequest) -> Option<()> {
    let mut generator = LocalGenerator::new(model, Bytes(16 << 20), Isa::best(), 1).ok()?;
    let answer = generator.start(request).ok()?;
    (0..2).try_for_each(|_| generator.next(&answer).ok().map(drop))
}

fn import(scratch: &Scratch, path: &Path, quantize: Option<Quantize>) -> Option<()> {
    let options = LanguageOptions { quantize, ..LanguageOptions::default() };
    let mut source = ModelSource::read(path, Weights::Beside, options, &text::FILES).ok()?;
    source.imported.model.language.as_ref()?;
    let attachments =
        text::attachments(&source.files, &mut source.imported.model, Default::default()).ok()?;
    let (prepared, sealed) =
        (source.attach(attachments).ok()?.prepare().ok()?, scratch.path("m.sealed"));
    prepared.seal(&sealed, (&key(), Cipher::FOR_MODELS), |_| {}).ok()?;
    run(&sealed)?;
    assert!(scratch.path("m.out").exists(), "what was sealed can be unsealed");
    Some(())
}

fn with_template(template: &[u8]) -> Files {
    let files = [(Attachment::TOKENIZER, TOKENIZER.as_bytes()), ("chat_template.jinja", template)];
    files.map(|(name, it)| (name.into(), it.into())).into()
}

/// Does what sealing does with a language model's files.
fn seal(files: &Files) -> Option<(Model, Files)> {
    let (eos_tokens, sampling) = (Vec::new(), Sampling::default());
    let language = Language { context: 4096, vocabulary: 1024, eos_tokens, sampling, padding: 16 };
    let mut model = Model { language: Some(language), ..Model::default() };
    let sealed = Files::from_iter(text::attachments(files, &mut model, Default::default()).ok()?);
    Some((model, sealed))
}

/// Seals the files, and then does what a client does.
fn load(files: &Files) -> Option<TextProcessor> {
    let (_, sealed) = seal(files)?;
    let processor =
        TextProcessor::load(&sealed[Attachment::TOKENIZER], &sealed[Attachment::TEXT_RECIPE]);
    Some(processor.expect("a client loads what was sealed"))
}

/// The last file takes all that is left.
fn split(mut data: &[u8], names: &[&str]) -> Files {
    let mut files = BTreeMap::new();
    for (index, name) in names.iter().enumerate() {
        let end = data.windows(SEPARATOR.len()).position(|window| window == SEPARATOR);
        let end = end.filter(|_| index + 1 < names.len()).unwrap_or(data.len());
        files.insert((*name).into(), data[..end].into());
        data = data.get(end + SEPARATOR.len()..).unwrap_or_default();
    }
    files
}
