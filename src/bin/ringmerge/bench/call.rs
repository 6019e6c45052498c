//! The command line of a benchmark. Each point of a sweep is that line with more flags, parsed again.

use std::ffi::OsString;

use anyhow::Result;
use clap::parser::ValueSource;
use clap::{Arg, Args as _, Command, FromArgMatches};
use ringmerge::bench::sweep::{self, Swept};
use ringmerge::bench::{machine, quote};
use ringmerge::job::error::usage;
use ringmerge::job::runner::Tuning;
use ringmerge::job::units;

use super::flags::{Args, Verb};

/// Replaces a secret in a report's command line.
const HIDDEN: &str = "HIDDEN";
const SECRET_WORDS: [&str; 5] = ["password", "secret", "token", "credential", "access.key"];

/// The flags of `bench` that mean nothing to a sort, besides those of the workload.
const NOT_FOR_SORT: [&str; 13] = [
    "job",
    "from",
    "serve",
    "reducer",
    "pipe",
    "one_pass",
    "max_key_size",
    "concurrent_reduces",
    "read_timeout",
    "retry_for",
    "tls_ca",
    "tls_cert",
    "tls_key",
];

#[derive(Clone)]
pub struct CommandLine {
    /// The arguments between `bench` and `sort`. The `sort` field has the rest, starting with that word.
    pub own: Vec<OsString>,
    sort: Vec<OsString>,
}

/// One point of a sweep.
pub struct Variant {
    pub swept: Swept,
    /// The swept flags that change the generated workload.
    pub reshaping: Swept,
    pub line: CommandLine,
    pub args: Args,
}

fn command() -> Command {
    Args::augment_args(Command::new("ringmerge bench").no_binary_name(true))
}

fn is_of_workload(flag: &Arg) -> bool {
    flag.get_help_heading() == Some("Workload")
}

impl CommandLine {
    pub fn of_this_process() -> Self {
        let mut own = Vec::from_iter(std::env::args_os().skip(2));
        // `sort` could also be a flag's value. It is the subcommand only if the arguments before it parse.
        let is_verb = |&index: &usize| {
            own[index] == "sort" && command().try_get_matches_from(&own[..index]).is_ok()
        };
        let sort = own.split_off((0..own.len()).find(is_verb).unwrap_or(own.len()));
        Self { own, sort }
    }

    /// The whole command line, with the token and secret settings hidden.
    pub fn without_secrets(&self) -> Vec<String> {
        let words = self.own.iter().chain(&self.sort).map(|word| word.to_string_lossy());
        let shown = words.scan(false, |is_token, word| {
            let follows_flag = std::mem::replace(is_token, word == "--token");
            let is_secret =
                |name: &str| SECRET_WORDS.iter().any(|secret| name.to_lowercase().contains(secret));
            Some(match word.split_once('=') {
                _ if follows_flag => HIDDEN.into(),
                Some((name, _)) if is_secret(name) => format!("{name}={HIDDEN}"),
                _ => word.into_owned(),
            })
        });
        ["ringmerge", "bench"].map(String::from).into_iter().chain(shown).collect()
    }

    pub fn sort_call(&self) -> String {
        Vec::from_iter(self.sort.iter().map(|word| quote(&word.to_string_lossy()))).join(" ")
    }

    /// Parses and checks every point of the sweep. Points that share a workload are adjacent, so it is generated once.
    pub fn variants(&self, args: &Args) -> Result<Vec<Variant>> {
        let command = command();
        let flag_of = |name: &str| {
            let flag = command.get_arguments().find(|flag| flag.get_long() == Some(name));
            flag.filter(|flag| is_of_workload(flag) || flag.get_help_heading() == Some("Tuning") || name == "reducer")
                .ok_or_else(|| usage!("--sweep {name}: only --reducer and the flags for tuning and the workload can be swept"))
        };
        let reshapes = |name: &str| flag_of(name).is_ok_and(is_of_workload);
        let mut axes = Vec::from_iter(&args.runs.sweep);
        axes.sort_by_key(|axis| !reshapes(&axis.name));
        let base = self.parse()?.tuning;
        let variant = |swept: Swept| {
            let mut line = self.clone();
            for (name, value) in &swept {
                line.set(flag_of(name)?, value, &base)?;
            }
            let args = line
                .parse()
                .map_err(|error| usage!("--sweep {}: {error}", sweep::label(&swept)))?;
            let reshaping = swept.clone().into_iter().filter(|(name, _)| reshapes(name)).collect();
            Ok(Variant { swept, reshaping, line, args })
        };
        sweep::points(axes)?.into_iter().map(variant).collect()
    }

    fn set(&mut self, flag: &Arg, value: &str, base: &Tuning) -> Result<()> {
        let name = flag.get_long().expect("it was found by that");
        let switch = OsString::from(format!("--{name}"));
        match (flag.get_action().takes_values(), value) {
            (true, _) if name == "cores" => {
                self.own.push(format!("--cores={}", first_cores(value, base)?).into())
            }
            (true, _) => self.own.push(format!("--{name}={value}").into()),
            (false, "true") => self.own.push(switch),
            (false, "false") => self.own.retain(|word| *word != switch),
            (false, _) => return Err(usage!("--sweep {name}={value}: expected true or false")),
        }
        Ok(())
    }

    /// Parses the line. Tuning flags that follow `sort` are merged into the result's `tuning`.
    fn parse(&self) -> Result<Args> {
        let matches =
            command().try_get_matches_from(self.own.iter().chain(&self.sort)).map_err(|error| {
                let text = error.to_string();
                usage!(
                    "{}",
                    text.trim_start_matches("error: ").split("\n\n").next().unwrap_or_default()
                )
            })?;
        let mut args = Args::from_arg_matches(&matches)?;
        if let Some(Verb::Sort(flags)) = &args.verb {
            let is_given = |flag: &&Arg| {
                matches.value_source(flag.get_id().as_str()) == Some(ValueSource::CommandLine)
            };
            let is_foreign = |flag: &&Arg| {
                is_of_workload(flag) || NOT_FOR_SORT.contains(&flag.get_id().as_str())
            };
            if let Some(name) =
                command().get_arguments().filter(is_foreign).find(is_given).and_then(Arg::get_long)
            {
                return Err(usage!("--{name} cannot be given before `sort`"));
            }
            args.tuning.resources = args.tuning.resources.or(flags.clone().resolve().1);
        }
        let allowed = machine::allowed_cores()?;
        let mut cores = args.tuning.resources.cores.iter().flat_map(|cores| &cores.0);
        if let Some(core) = cores.find(|core| !allowed.contains(core)) {
            return Err(usage!("--cores: this process may not run on core {core}"));
        }
        Ok(args)
    }
}

/// In a sweep, `cores` is a count. Returns the first `count` cores of `--cores`, or else of the allowed cores.
fn first_cores(count: &str, base: &Tuning) -> Result<String> {
    let cores =
        base.resources.cores.clone().map_or_else(machine::allowed_cores, |cores| Ok(cores.0))?;
    let first =
        count.parse().ok().filter(|&count| count > 0).and_then(|count: usize| cores.get(..count));
    let have = units::show_count(cores.len() as u64, "core");
    let first = first.ok_or_else(|| {
        usage!("--sweep cores={count}: expected a count; there are {have} to use")
    })?;
    Ok(Vec::from_iter(first.iter().map(usize::to_string)).join(","))
}
