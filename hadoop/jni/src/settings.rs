//! Reads the Java classes `EngineSettings` and `SortSettings`, field by field, into the engine's own types.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use jni::objects::{JByteArray, JObject, JObjectArray, JString};
use jni::signature::FieldSignature;
use jni::strings::JNIString;
use jni::{Env, jni_sig, jni_str};
use ringmerge::format::KeyFields;
use ringmerge::{Job, Node, NodeBuilder, Order, Shuffle};

use crate::combiner::Combiner;
use crate::comparator::Comparator;
use crate::java::Object;
use crate::key_form::KeyForm;
use crate::tls;

const HMAC: &str = "hadoop.security.secret-manager.key-generator.algorithm";

pub struct Settings {
    pub node: NodeBuilder,
    pub job: Job,
    pub shuffle: Shuffle,
    pub maps: u32,
    pub partition: u32,
    pub is_order_foreign: bool,
}

impl Settings {
    pub fn read(env: &mut Env, settings: &JObject) -> Result<Self> {
        let mut fields = Fields { env, object: settings };
        let foreign_job = fields.foreign_job()?;
        let is_order_foreign = foreign_job.is_some();
        let mut job = match foreign_job {
            Some(job) => job,
            None => Job::new(fields.of_order(|order| order.order())?),
        };
        if let Some(object) =
            fields.object("combiner", jni_sig!("Lringmerge/hadoop/JobCombiner;"))?
        {
            job = job.foreign_combiner(Combiner(object));
        }
        let spill_key = fields.bytes("spillKey")?;
        if !spill_key.is_empty() {
            job = job.encrypted(&spill_key)?;
        }

        let node = fields.node()?.concurrent_reduces(1).encrypt_scratch(!spill_key.is_empty());
        let job = job
            .codec(fields.string("codec")?.parse().context("mapreduce.map.output.compress.codec")?)
            .codec_buffer_bytes(fields.int("codecBufferBytes")? as usize);
        let partition = fields.int("partition")?;
        let mut shuffle = Shuffle::new(fields.string("jobId")?, partition, fields.bytes("secret")?)
            .hmac(fields.string("hmac")?.parse().context(HMAC)?)
            // An idle connection would count against the server's limit, which other tasks share.
            .keep_alive(false)
            .read_timeout(Duration::from_millis(fields.long("readTimeoutMs")?));
        if let Some(object) = fields.object("tls", jni_sig!("Lringmerge/hadoop/ShuffleTls;"))? {
            shuffle = shuffle.tls(tls::client_config(fields.env, object)?);
        }
        Ok(Self { node, job, shuffle, maps: fields.int("maps")?, partition, is_order_foreign })
    }
}

pub struct SortSettings {
    pub node: NodeBuilder,
    pub job: Job,
    pub keys: KeyForm,
    pub is_order_foreign: bool,
}

impl SortSettings {
    pub fn read(env: &mut Env, settings: &JObject) -> Result<Self> {
        let mut fields = Fields { env, object: settings };
        let node = fields.node()?.concurrent_reduces(fields.int("sorts")? as usize);
        let is_encrypted =
            fields.env.get_field(settings, jni_str!("isEncrypted"), jni_sig!("Z"))?;
        let node = node.encrypt_scratch(is_encrypted.z()?);
        if let Some(job) = fields.foreign_job()? {
            return Ok(Self { node, job, keys: KeyForm::FOREIGN, is_order_foreign: true });
        }
        let name = fields.of_order(|order| order.string("name"))?;
        let keys = KeyForm::of(&name, fields.int("partitions")?);
        let order = match keys {
            KeyForm::Partitioned => fields.of_order(|order| order.order())?,
            KeyForm::Joined { .. } => Order::raw(),
        };
        Ok(Self { node, job: Job::new(order), keys, is_order_foreign: false })
    }
}

struct Fields<'a, 'local> {
    env: &'a mut Env<'local>,
    object: &'a JObject<'a>,
}

impl Fields<'_, '_> {
    fn node(&mut self) -> Result<NodeBuilder> {
        let node = Node::builder()
            .memory(self.long("memoryBytes")?)
            .threads(self.int("threads")? as usize);
        Ok(self.strings("scratchDirs")?.into_iter().fold(node, NodeBuilder::scratch_dir))
    }

    /// `None` unless the job's own comparator decides the order.
    fn foreign_job(&mut self) -> Result<Option<Job>> {
        let comparator = self.object("comparator", jni_sig!("Lringmerge/hadoop/JobComparator;"))?;
        let comparator = comparator.map(|object| Comparator::new(self.env, object)).transpose()?;
        Ok(comparator.map(|comparator| Job::in_foreign_order(Arc::new(comparator))))
    }

    fn of_order<T>(&mut self, read: impl FnOnce(&mut Fields) -> Result<T>) -> Result<T> {
        let signature = jni_sig!("Lringmerge/hadoop/KeyOrder;");
        let order = self.env.get_field(self.object, jni_str!("order"), signature)?.l()?;
        read(&mut Fields { env: self.env, object: &order })
    }

    fn order(&mut self) -> Result<Order> {
        Ok(match self.string("name")?.as_str() {
            "raw" => Order::raw(),
            "long-decreasing" => Order::long_decreasing(),
            "key-fields" => Order::key_fields(
                KeyFields::parse(&self.string("fieldOptions")?, &self.bytes("fieldSeparator")?)
                    .context("mapreduce.partition.keycomparator.options")?,
            ),
            key_type => {
                let setting = self.string("declaredBy")?;
                Order::of(
                    key_type
                        .parse()
                        .context(format!("{setting} is not raw, java or a key type"))?,
                )
            }
        })
    }

    fn object(&mut self, name: &str, class: FieldSignature) -> Result<Option<Object>> {
        let object = self.env.get_field(self.object, JNIString::new(name), class)?.l()?;
        Object::keep(self.env, &object)
    }

    fn int(&mut self, name: &str) -> Result<u32> {
        let value = self.env.get_field(self.object, JNIString::new(name), jni_sig!("I"))?.i()?;
        value.try_into().with_context(|| format!("{name} is {value}"))
    }

    fn long(&mut self, name: &str) -> Result<u64> {
        let value = self.env.get_field(self.object, JNIString::new(name), jni_sig!("J"))?.j()?;
        value.try_into().with_context(|| format!("{name} is {value}"))
    }

    fn bytes(&mut self, name: &str) -> Result<Vec<u8>> {
        let array = self.env.get_field(self.object, JNIString::new(name), jni_sig!("[B"))?.l()?;
        let array = self.env.cast_local::<JByteArray>(array)?;
        Ok(self.env.convert_byte_array(array)?)
    }

    fn string(&mut self, name: &str) -> Result<String> {
        let text = self
            .env
            .get_field(self.object, JNIString::new(name), jni_sig!("Ljava/lang/String;"))?
            .l()?;
        Ok(self.env.cast_local::<JString>(text)?.try_to_string(self.env)?)
    }

    fn strings(&mut self, name: &str) -> Result<Vec<String>> {
        let array = self
            .env
            .get_field(self.object, JNIString::new(name), jni_sig!("[Ljava/lang/String;"))?
            .l()?;
        let array = self.env.cast_local::<JObjectArray<JString>>(array)?;
        (0..array.len(self.env)?)
            .map(|index| Ok(array.get_element(self.env, index)?.try_to_string(self.env)?))
            .collect()
    }
}
