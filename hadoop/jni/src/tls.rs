//! A TLS client that leaves all certificate decisions to Hadoop, through the Java class
//! `ShuffleTls`.
//!
//! rustls runs the connection and its ciphers. Java holds the key and trust stores and checks the
//! signatures, since Hadoop accepts certificates that rustls cannot parse. No private key leaves
//! Java.

use std::sync::Arc;

use anyhow::Result;
use jni::objects::{JByteArray, JIntArray, JObject, JObjectArray, JString};
use jni::sys::jint;
use jni::{Env, jni_sig, jni_str};
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{ResolvesClientCert, verify_server_name};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::sign::{CertifiedKey, Signer, SigningKey};
use rustls::{ClientConfig, DigitallySignedStruct, Error, SignatureAlgorithm, SignatureScheme};

use crate::java::{Object, with_java};

pub fn client_config(env: &mut Env, object: Object) -> Result<Arc<ClientConfig>> {
    let array = object.call(env, jni_str!("schemes"), jni_sig!("()[I"), &[])?.l()?;
    let array = env.cast_local::<JIntArray>(array)?;
    let mut schemes = vec![0; array.len(env)?];
    array.get_region(env, 0, &mut schemes)?;
    let schemes = schemes.into_iter().map(|scheme| (scheme as u16).into()).collect();
    let stores = Arc::new(Stores { object, schemes });
    #[expect(deprecated, reason = "ring lacks only post-quantum key exchange, as Hadoop does")]
    let provider = rustls::crypto::ring::default_provider();
    let builder = ClientConfig::builder_with_provider(provider.into())
        .with_safe_default_protocol_versions()?
        .dangerous()
        .with_custom_certificate_verifier(stores.clone());
    Ok(builder.with_client_cert_resolver(stores).into())
}

#[derive(Debug)]
struct Stores {
    object: Object,
    /// The signature schemes that this JVM supports.
    schemes: Vec<SignatureScheme>,
}

impl ServerCertVerifier for Stores {
    fn verify_server_cert(
        &self,
        own: &CertificateDer<'_>,
        others: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        // Java's HTTPS client asks Hadoop's verifier only about a name that fails the standard check.
        let is_named =
            ParsedCertificate::try_from(own).and_then(|own| verify_server_name(&own, name));
        let chain = Vec::from_iter([own].into_iter().chain(others).map(|each| &each[..]));
        in_java(|env| {
            let (host, chain) = (JString::from_str(env, name.to_str())?, arrays(env, &chain)?);
            let arguments = [(&host).into(), (&chain).into(), is_named.is_ok().into()];
            let signature = jni_sig!("(Ljava/lang/String;[[BZ)V");
            self.object.call(env, jni_str!("checkServer"), signature, &arguments)?.v()
        })
        .map(|()| ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        in_java(|env| {
            let parts = arrays(env, &[certificate, message, signed.signature()])?;
            let arguments = [code(signed.scheme).into(), (&parts).into()];
            self.object.call(env, jni_str!("checkSignature"), jni_sig!("(I[[B)V"), &arguments)?.v()
        })
        .map(|()| HandshakeSignatureValid::assertion())
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        use SignatureScheme::{RSA_PKCS1_SHA256, RSA_PKCS1_SHA384, RSA_PKCS1_SHA512};
        if matches!(signed.scheme, RSA_PKCS1_SHA256 | RSA_PKCS1_SHA384 | RSA_PKCS1_SHA512) {
            return Err(rustls::PeerMisbehaved::SignedHandshakeWithUnadvertisedSigScheme.into());
        }
        self.verify_tls12_signature(message, certificate, signed)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.schemes.clone()
    }
}

impl ResolvesClientCert for Stores {
    fn resolve(&self, issuers: &[&[u8]], offered: &[SignatureScheme]) -> Option<Arc<CertifiedKey>> {
        let choose = |env: &mut Env| {
            let (issuers, schemes) = (arrays(env, issuers)?, JIntArray::new(env, offered.len())?);
            schemes.set_region(env, 0, &Vec::from_iter(offered.iter().copied().map(code)))?;
            let signature = jni_sig!("([[B[I)Lringmerge/hadoop/ShuffleTls$Identity;");
            let arguments = [(&issuers).into(), (&schemes).into()];
            let identity =
                self.object.call(env, jni_str!("identity"), signature, &arguments)?.l()?;
            (!identity.is_null()).then(|| certified_key(env, &identity)).transpose()
        };
        // On an error, send no certificate. If the server refuses, Java's HTTP client probes it.
        in_java(choose).ok()?
    }

    fn has_certs(&self) -> bool {
        true
    }
}

fn certified_key(env: &mut Env, identity: &JObject) -> jni::errors::Result<Arc<CertifiedKey>> {
    let scheme = (env.get_field(identity, jni_str!("scheme"), jni_sig!("I"))?.i()? as u16).into();
    let chain = env.get_field(identity, jni_str!("chain"), jni_sig!("[[B"))?.l()?;
    let chain = env.cast_local::<JObjectArray<JByteArray>>(chain)?;
    let mut certificates = Vec::new();
    for index in 0..chain.len(env)? {
        let certificate = chain.get_element(env, index)?;
        certificates.push(env.convert_byte_array(certificate)?.into());
    }
    let key = Identity { object: Object(env.new_global_ref(identity)?).into(), scheme };
    Ok(CertifiedKey::new(certificates, Arc::new(key)).into())
}

/// A client's private key, and the scheme that Java has chosen for it.
#[derive(Clone, Debug)]
struct Identity {
    object: Arc<Object>,
    scheme: SignatureScheme,
}

impl SigningKey for Identity {
    fn choose_scheme(&self, _: &[SignatureScheme]) -> Option<Box<dyn Signer>> {
        Some(Box::new(self.clone()))
    }

    /// A placeholder: rustls uses this only on a server, to choose a cipher suite.
    fn algorithm(&self) -> SignatureAlgorithm {
        SignatureAlgorithm::Anonymous
    }
}

impl Signer for Identity {
    fn sign(&self, message: &[u8]) -> Result<Vec<u8>, Error> {
        in_java(|env| {
            let message = env.byte_array_from_slice(message)?;
            let signed = self.object.call(
                env,
                jni_str!("sign"),
                jni_sig!("([B)[B"),
                &[(&message).into()],
            )?;
            let signed = env.cast_local::<JByteArray>(signed.l()?)?;
            env.convert_byte_array(signed)
        })
    }

    fn scheme(&self) -> SignatureScheme {
        self.scheme
    }
}

fn code(scheme: SignatureScheme) -> jint {
    u16::from(scheme).into()
}

fn arrays<'a>(
    env: &mut Env<'a>,
    all: &[&[u8]],
) -> jni::errors::Result<JObjectArray<'a, JByteArray<'a>>> {
    let arrays = JObjectArray::<JByteArray>::new(env, all.len(), JByteArray::default())?;
    for (index, bytes) in all.iter().enumerate() {
        let array = env.byte_array_from_slice(bytes)?;
        arrays.set_element(env, index, &array)?;
        env.delete_local_ref(array);
    }
    Ok(arrays)
}

fn in_java<T>(body: impl FnOnce(&mut Env) -> jni::errors::Result<T>) -> Result<T, Error> {
    with_java(body).map_err(|error| Error::General(error.to_string()))
}
