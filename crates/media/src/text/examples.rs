//! Examples to train a language model on: the tokens that serving would send, and which of them
//! the model is to predict.

use std::ops::Range;

use cloister_graph::Language;
use serde_json::Value;

use super::{Chat, TextProcessor, check_len};

/// A text or a chat as tokens.
#[derive(Default)]
pub(crate) struct Example {
    pub ids: Vec<u32>,
    /// Each token's flag, as [`TextSet`](cloister_graph::TextSet) defines it.
    pub flags: Vec<u8>,
}

impl Example {
    fn push(&mut self, ids: &[u32], is_learned: bool) {
        self.ids.extend_from_slice(ids);
        self.flags.resize(self.ids.len(), is_learned.into());
        // Nothing comes before the first token to predict it from.
        self.flags.iter_mut().take(1).for_each(|first| *first = 0);
    }
}

/// Where an answer is among the tokens of a whole text.
struct Answer {
    /// If a token spans the prompt's end, this starts after that token.
    range: Range<usize>,
    /// The tokens before the range that the next two fields replace.
    replaced: usize,
    prompt_end: Vec<u32>,
    start: Vec<u32>,
}

impl TextProcessor {
    /// A raw `prompt`, which may be empty, and its continuation. The loss counts the continuation
    /// and the token that ends a sequence.
    pub(crate) fn continuation(
        &self,
        (prompt, completion): (&str, &str),
        language: &Language,
    ) -> Result<Example, String> {
        check_len("text", prompt.len() + completion.len())?;
        let eos = self.named_token("eos_token").filter(|it| language.eos_tokens.contains(it));
        let eos = eos.or(language.eos_tokens.first().copied());
        let eos = eos.ok_or("the model names no token that ends a text; set its eos_token_id")?;
        let [before, _] = self.frame();
        let encode = |text: &str| {
            let tokens =
                if text.is_empty() { Vec::new() } else { self.tokenizer.encode_with(text, &[])? };
            Ok::<_, String>([&before[..], &tokens].concat())
        };
        let mut whole = encode(&[prompt, completion].concat())?;
        whole.push(eos);
        let mut answer = self.locate(&encode(prompt)?, &whole)?;
        answer.range.end = whole.len();
        Ok(join(&whole, &[answer]))
    }

    /// A chat. The loss counts the assistant's messages from the index `first` on, unless their
    /// `weight` is 0, and each one's end-of-turn token.
    ///
    /// An answer starts where the prompt ends that serving would make of the messages before it,
    /// and ends with the first token at which generation would stop.
    pub(crate) fn conversation(
        &self,
        chat: &Chat,
        first: usize,
        language: &Language,
    ) -> Result<Example, String> {
        if self.chat_template(false).is_none() {
            return Err("the model has no chat template; give \"text\", or \"prompt\" and \
                        \"completion\", or use its instruction-tuned version"
                .into());
        }
        let messages = Vec::from_iter(chat.messages.iter().map(as_served));
        let encode = |len: usize, is_prompt: bool| {
            let mut part = Chat { messages: messages[..len].to_vec(), ..chat.clone() };
            part.variables.insert("add_generation_prompt".into(), is_prompt.into());
            part.encode(&self.tokenizer, &self.recipe)
        };
        let is_learned = |&index: &usize| {
            messages[index]["role"] == "assistant"
                && messages[index]["weight"].as_f64() != Some(0.0)
        };
        let learned = Vec::from_iter((first.max(1)..messages.len()).filter(is_learned));
        let last = learned.last().ok_or(
            "the chat has no answer to learn; after the prompt, add a message whose \"role\" is \
             \"assistant\"",
        )?;
        let (whole, mut answers) = (encode(last + 1, false)?, Vec::<Answer>::new());
        for index in learned {
            let about = |problem: &str| format!("messages[{index}] {problem}");
            let mut answer = self.locate(&encode(index, true)?, &whole).map_err(|it| about(&it))?;
            let start = answer.range.start;
            let len = whole[start..].iter().position(|id| language.eos_tokens.contains(id));
            let overlaps = answers.last().is_some_and(|it| it.range.end > start - answer.replaced);
            let len = len.filter(|_| !overlaps).ok_or(
                "the model's chat template does not end each answer with a token that stops \
                 generation; mend the template, or add its end-of-turn token to eos_token_id",
            )?;
            answer.range.end = start + len + 1;
            answers.push(answer);
        }
        Ok(join(&whole, &answers))
    }

    /// Whether `text` spells out a special token.
    pub(crate) fn has_special_token(&self, text: &str) -> bool {
        let at = |(start, _)| self.tokenizer.control_at(&text[start..]);
        text.char_indices().filter_map(at).any(|(_, control)| control.is_special)
    }

    /// Finds where `whole` goes on from `prompt`. A token that spans the two is split, since the
    /// model will see the prompt's own tokens.
    fn locate(&self, prompt: &[u32], whole: &[u32]) -> Result<Answer, String> {
        let common = prompt.iter().zip(whole).take_while(|(a, b)| a == b).count();
        let vocabulary = &self.decoder.as_ref().ok_or("the model is an encoder")?.vocabulary;
        let spell =
            |ids: &[u32]| Vec::from_iter(ids.iter().flat_map(|&id| vocabulary.entry(id)).copied());
        let (prompt_end, mut spanning, mut end) = (spell(&prompt[common..]), Vec::new(), common);
        while spanning.len() < prompt_end.len() && end < whole.len() {
            spanning.extend(spell(&whole[end..=end]));
            end += 1;
        }
        let rest = spanning.strip_prefix(&prompt_end[..]).ok_or(
            "does not follow the prompt that the chat template writes for it, so its tokens \
             cannot be told from the prompt's; give each answer a line of its own, without a \
             system message if the template moves that, or mend the template",
        )?;
        let start = match str::from_utf8(rest) {
            Ok("") | Err(_) => Vec::new(),
            Ok(rest) => self.tokenizer.encode_continuation(rest)?,
        };
        if spell(&start) != rest {
            return Err("starts inside a token of its prompt; move the white space between the \
                        two to the start of the answer, or remove it"
                .into());
        }
        let prompt_end = prompt[common..].to_vec();
        Ok(Answer { range: end..end, replaced: end - common, prompt_end, start })
    }
}

/// The tokens up to the end of the last answer.
fn join(whole: &[u32], answers: &[Answer]) -> Example {
    let (mut example, mut done) = (Example::default(), 0);
    for Answer { range, replaced, prompt_end, start } in answers {
        example.push(&whole[done..range.start - replaced], false);
        example.push(prompt_end, false);
        example.push(start, true);
        example.push(&whole[range.clone()], true);
        done = range.end;
    }
    example
}

/// A message in OpenAI's form, as the proxy passes it to the template.
fn as_served(message: &Value) -> Value {
    let mut message = message.clone();
    if message["role"] == "developer" {
        message["role"] = "system".into();
    }
    let calls = message.get_mut("tool_calls").and_then(Value::as_array_mut).into_iter().flatten();
    for arguments in calls.filter_map(|call| call.pointer_mut("/function/arguments")) {
        if let Some(Ok(parsed)) = arguments.as_str().map(serde_json::from_str) {
            *arguments = parsed;
        }
    }
    message
}
