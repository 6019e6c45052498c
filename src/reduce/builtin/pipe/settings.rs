//! Reads a Streaming job's command and settings as `PipeMapRed` and `PipeReducer` do.

use std::collections::BTreeMap;
use std::env;
use std::path::{self, PathBuf};
use std::process::Command;
use std::str::FromStr;
use std::time::Duration;

use nix::unistd::{AccessFlags, access};

use super::PipeError;

/// Settings that choose a framing, with the one value of each that means lines of text.
const TEXT_FRAMING: [(&str, &str); 4] = [
    ("stream.reduce.input", "text"),
    ("stream.reduce.output", "text"),
    ("stream.reduce.input.writer.class", "org.apache.hadoop.streaming.io.TextInputWriter"),
    ("stream.reduce.output.reader.class", "org.apache.hadoop.streaming.io.TextOutputReader"),
];

#[derive(Debug, Clone)]
pub struct StreamingSettings {
    pub program: PathBuf,
    arguments: Vec<String>,
    environment: Vec<(String, String)>,
    pub input_separator: Vec<u8>,
    pub output_separator: Vec<u8>,
    pub output_key_fields: usize,
    pub reporter_prefix: String,
    pub is_status_checked: bool,
    /// How long to wait for a silent child of a reducer that has exited. `None` is for ever.
    pub timeout: Option<Duration>,
}

impl StreamingSettings {
    pub fn new(command: &str, conf: &BTreeMap<String, String>) -> Result<Self, PipeError> {
        for (name, text) in TEXT_FRAMING {
            if let Some(value) =
                conf.get(name).filter(|value| !value.trim().eq_ignore_ascii_case(text))
            {
                return Err(PipeError::Invalid(format!(
                    "{name} is {value:?}, but only text can be piped; run this job in Hadoop, with the shuffle plugin"
                )));
            }
        }
        let text = |name, default| conf.get(name).map_or(default, String::as_str);
        let output_separator = text("stream.reduce.output.field.separator", "\t");
        if output_separator.is_empty() {
            return Err(PipeError::Invalid("stream.reduce.output.field.separator is empty".into()));
        }
        let timeout_ms = parse(conf, "mapreduce.task.timeout", 600_000i64)?;
        let mut words = split(command).into_iter();
        let program = words
            .next()
            .ok_or_else(|| PipeError::Invalid("the reducer's command is empty".into()))?;
        Ok(Self {
            program: find(program)?,
            arguments: words.map(str::to_owned).collect(),
            environment: environment(conf)?,
            input_separator: text("stream.reduce.input.field.separator", "\t").into(),
            output_separator: output_separator.into(),
            output_key_fields: parse(conf, "stream.num.reduce.output.key.fields", 1i32)?.max(1)
                as usize,
            reporter_prefix: text("stream.stderr.reporter.prefix", "reporter:").into(),
            is_status_checked: parse(conf, "stream.non.zero.exit.is.failure", true)?,
            timeout: (timeout_ms > 0).then(|| Duration::from_millis(timeout_ms as u64)),
        })
    }

    /// The command without Hadoop's environment variables.
    pub fn plain_command(&self) -> Command {
        let mut command = Command::new(&self.program);
        command.args(&self.arguments);
        command
    }

    pub fn command(&self, partition: u32) -> Command {
        let mut command = self.plain_command();
        command.envs(self.environment.iter().map(|(name, value)| (name, value)));
        for name in ["mapreduce_task_partition", "mapred_task_partition"] {
            command.env(name, partition.to_string());
        }
        for name in ["mapreduce_task_ismap", "mapred_task_is_map"] {
            command.env(name, "false");
        }
        let job = self.environment.iter().find(|(name, _)| name == "mapreduce_job_id");
        if let Some(job) = job.and_then(|(_, id)| id.strip_prefix("job_")) {
            let task = format!("{job}_r_{partition:06}");
            command.env("mapred_job_id", format!("job_{job}"));
            for name in ["mapreduce_task_id", "mapred_tip_id"] {
                command.env(name, format!("task_{task}"));
            }
            for name in ["mapreduce_task_attempt_id", "mapred_task_id"] {
                command.env(name, format!("attempt_{task}_0"));
            }
        }
        command
    }
}

fn parse<T: FromStr>(
    conf: &BTreeMap<String, String>,
    name: &str,
    default: T,
) -> Result<T, PipeError> {
    conf.get(name).map_or(Ok(default), |value| {
        let invalid = |_| PipeError::Invalid(format!("{name} cannot be {value:?}"));
        value.trim().to_ascii_lowercase().parse().map_err(invalid)
    })
}

/// Splits at spaces. Quotes group text and also end a word; nothing escapes them.
fn split(mut command: &str) -> Vec<&str> {
    let mut words = Vec::new();
    while let Some(at) = command.find([' ', '\'', '"']) {
        let (delimiter, rest) = command[at..].split_at(1);
        let (quoted, rest) = match delimiter {
            " " => ("", rest),
            quote => rest.split_once(quote).unwrap_or((rest, "")),
        };
        words.extend([&command[..at], quoted]);
        command = rest;
    }
    words.push(command);
    words.retain(|word| !word.is_empty());
    words
}

/// Looks in the working directory and then on `PATH`.
fn find(program: &str) -> Result<PathBuf, PipeError> {
    let search_path = env::var_os("PATH").unwrap_or_default();
    let dirs = [PathBuf::new()].into_iter().chain(env::split_paths(&search_path));
    let mut candidates = dirs.filter_map(|dir| path::absolute(dir.join(program)).ok());
    let problem = match candidates.find(|path| path.is_file()) {
        Some(path) if access(&path, AccessFlags::X_OK).is_ok() => return Ok(path),
        Some(path) => format!(
            "{} is not executable; use chmod +x, or name its interpreter first",
            path.display()
        ),
        None if program == "aggregate" => {
            "aggregate is part of Hadoop; run this job there, with the shuffle plugin".into()
        }
        None => format!("{program:?} is neither in the working directory nor on PATH"),
    };
    Err(PipeError::Invalid(format!("the reducer {problem}")))
}

/// Every setting, with `_` for each character of its name that is no letter or digit, and then
/// the pairs of `-cmdenv`.
fn environment(conf: &BTreeMap<String, String>) -> Result<Vec<(String, String)>, PipeError> {
    let chars_max = parse(conf, "stream.jobconf.truncate.limit", -1i32)?;
    let chars_max = usize::try_from(chars_max).unwrap_or(usize::MAX);
    let settings = conf.iter().map(|(name, value)| {
        let name = name.replace(|c: char| !c.is_ascii_alphanumeric(), "_");
        (name, value.chars().take(chars_max).collect())
    });
    let added = conf.get("stream.addenvironment").into_iter().flat_map(|pairs| pairs.split(' '));
    let added = added.filter_map(|pair| pair.split_once('='));
    Ok(settings.chain(added.map(|(name, value)| (name.into(), value.into()))).collect())
}

#[cfg(test)]
mod tests {
    #[test]
    fn commands_split_as_in_hadoop() {
        for (command, words) in [
            ("  a  b ", &["a", "b"][..]),
            (r#"sh -c 'echo "x y" | cat'"#, &["sh", "-c", r#"echo "x y" | cat"#]),
            (r#"a"b c"d '' e\ f"#, &["a", "b c", "d", "e\\", "f"]),
            ("a 'b c", &["a", "b c"]),
        ] {
            assert_eq!(super::split(command), words);
        }
    }
}
